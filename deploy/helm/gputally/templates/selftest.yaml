{{- if (.Values.selftest).enabled }}
{{- $test := .Values.selftest }}
{{- $request := include "gputally.testRequest" . | fromYaml }}
{{- $claim := "" }}
{{- with $request.deviceClassName }}
{{- $claim = include "gputally.claimTemplate" (dict "root" $ "word" "selftest" "requests" (list (dict "deviceClassName" .))) }}
{{ $claim }}
{{- end }}
{{- $resources := deepCopy ($test.resources | default dict) }}
{{- $_ := set $resources "limits" (merge dict ($request.limits | default dict) ($resources.limits | default dict)) }}
{{- if $claim }}
{{- $_ := set $resources "claims" (list (dict "name" "gpu")) }}
{{- end }}
{{- /* The agent's own certificate will do as a CA. Its key is never mounted. */}}
{{- $ca := $test.caSecret | default .Values.web.tlsSecret }}
---
apiVersion: v1
kind: Pod
metadata:
  name: {{ include "gputally.fullname" . }}-selftest
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "gputally.testLabels" . | fromYaml) ($test.podLabels | default dict) | toYaml | nindent 4 }}
  annotations:
    {{- $hook := dict "helm.sh/hook" "test" "helm.sh/hook-delete-policy" "before-hook-creation" }}
    {{- merge $hook ($test.podAnnotations | default dict) | toYaml | nindent 4 }}
spec:
  restartPolicy: Never
  activeDeadlineSeconds: 1800
  {{- /* To find its node's agent among the pods. */}}
  serviceAccountName: {{ include "gputally.serviceAccountName" . }}
  enableServiceLinks: false
  {{- $placement := dict
    "runtimeClassName" (include "gputally.runtimeClassName" .)
    "schedulerName" ($test.schedulerName | default $request.schedulerName)
    "nodeSelector" (include "gputally.testNodeSelector" . | fromYaml)
    "affinity" .Values.affinity
    "tolerations" $test.tolerations
    "imagePullSecrets" .Values.imagePullSecrets
    "securityContext" .Values.podSecurityContext }}
  {{- range $key, $value := $placement }}
  {{- if $value }}
  {{- dict $key $value | toYaml | nindent 2 }}
  {{- end }}
  {{- end }}
  {{- with $claim }}
  resourceClaims:
    - {name: gpu, resourceClaimTemplateName: {{ (fromYaml .).metadata.name }}}
  {{- end }}
  containers:
    - name: selftest
      image: {{ include "gputally.image" . | quote }}
      imagePullPolicy: {{ .Values.image.pullPolicy }}
      args:
        - selftest
        - {{ printf "--agent-namespace=%s" .Release.Namespace | quote }}
        - --pod-uid=$(POD_UID)
        {{- if $test.allowShared }}
        - --allow-shared
        {{- end }}
        {{- if $ca }}
        - --agent-ca=/etc/gputally/ca/ca.crt
        {{- end }}
        {{- if $test.clientTlsSecret }}
        - --agent-cert=/etc/gputally/client/tls.crt
        - --agent-key=/etc/gputally/client/tls.key
        {{- end }}
        {{- range $test.extraArgs }}
        - {{ quote . }}
        {{- end }}
      env:
        - name: NODE_NAME
          valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
        - name: POD_UID
          valueFrom: {fieldRef: {fieldPath: metadata.uid}}
        - name: NVIDIA_DRIVER_CAPABILITIES
          value: compute,utility
        {{- with $test.basicAuthSecret }}
        - name: GPUTALLY_AGENT_USER
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: username}}
        - name: GPUTALLY_AGENT_PASSWORD
          valueFrom: {secretKeyRef: {name: {{ quote . }}, key: password}}
        {{- end }}
        {{- with $test.extraEnv }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
      terminationMessagePolicy: FallbackToLogsOnError
      resources:
        {{- toYaml $resources | nindent 8 }}
      {{- with $test.securityContext }}
      securityContext:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      volumeMounts:
        - {name: tmp, mountPath: /tmp}  {{- /* HAMi's library writes there. */}}
        {{- if $ca }}
        - {name: ca, mountPath: /etc/gputally/ca, readOnly: true}
        {{- end }}
        {{- if $test.clientTlsSecret }}
        - {name: client, mountPath: /etc/gputally/client, readOnly: true}
        {{- end }}
        {{- with $test.extraVolumeMounts }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
  volumes:
    - {name: tmp, emptyDir: {}}
    {{- with $ca }}
    - name: ca
      secret:
        secretName: {{ quote . }}
        items: [{key: {{ ternary "tls.crt" "ca.crt" (empty $test.caSecret) }}, path: ca.crt}]
    {{- end }}
    {{- with $test.clientTlsSecret }}
    - name: client
      secret: {secretName: {{ quote . }}}
    {{- end }}
    {{- with $test.extraVolumes }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
{{- end }}
