{{- if .Values.archive.enabled }}
{{- $archive := .Values.archive }}
{{- $name := printf "%s-archive" (include "gputally.fullname" .) }}
{{- if not $archive.persistence.existingClaim }}
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gputally.labels" . | nindent 4 }}
  annotations:
    helm.sh/resource-policy: keep  # it may be the only record of past bills
spec:
  accessModes: [ReadWriteOnce]
  {{- with $archive.persistence.storageClassName }}
  storageClassName: {{ . | quote }}
  {{- end }}
  resources:
    requests:
      storage: {{ $archive.persistence.size | quote }}
{{- end }}
---
apiVersion: batch/v1
kind: CronJob
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gputally.labels" . | nindent 4 }}
spec:
  schedule: {{ $archive.schedule | quote }}
  timeZone: {{ $archive.timezone | quote }}
  concurrencyPolicy: Forbid
  jobTemplate:
    spec:
      backoffLimit: 3
      activeDeadlineSeconds: 21600  # or a stuck run would hold back every later one
      template:
        metadata:
          labels:
            {{- include "gputally.selectorLabels" . | nindent 12 }}
            app.kubernetes.io/component: archive
        spec:
          restartPolicy: Never
          automountServiceAccountToken: false
          {{- range $key, $value := merge (pick $archive "nodeSelector" "tolerations") (pick .Values "imagePullSecrets") }}
          {{- if $value }}
          {{- dict $key $value | toYaml | nindent 10 }}
          {{- end }}
          {{- end }}
          securityContext:
            runAsNonRoot: true
            seccompProfile:
              type: RuntimeDefault
            {{- if not .Values.openshift.enabled }} {{- /* OpenShift chooses them itself. */}}
            runAsUser: 65532
            runAsGroup: 65532
            fsGroup: 65532
            {{- end }}
          containers:
            - name: archive
              image: {{ include "gputally.image" . | quote }}
              imagePullPolicy: {{ .Values.image.pullPolicy }}
              {{- /* The period is in `args` alone, so a Job with other args prints any bill. */}}
              command:
                - gputally
                - report
                - {{ required "archive.prometheusUrl: name the server, such as http://prometheus.monitoring:9090" $archive.prometheusUrl | printf "--prometheus=%s" | quote }}
                - --archive=/archive/gputally.db
                - {{ printf "--timezone=%s" $archive.timezone | quote }}
                {{- with $archive.selector }}
                - {{ printf "--selector=%s" . | quote }}
                {{- end }}
                {{- range $archive.extraArgs }}
                - {{ quote . }}
                {{- end }}
              args:
                - {{ printf "--last=%s" $archive.lookback | quote }}
                - --allow-gaps
              {{- with $archive.extraEnv }}
              env:
                {{- toYaml . | nindent 16 }}
              {{- end }}
              resources:
                {{- toYaml $archive.resources | nindent 16 }}
              securityContext:
                readOnlyRootFilesystem: true
                allowPrivilegeEscalation: false
                capabilities:
                  drop: [ALL]
              volumeMounts:
                - name: archive
                  mountPath: /archive
                {{- with $archive.extraVolumeMounts }}
                {{- toYaml . | nindent 16 }}
                {{- end }}
          volumes:
            - name: archive
              persistentVolumeClaim:
                claimName: {{ $archive.persistence.existingClaim | default $name | quote }}
            {{- with $archive.extraVolumes }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
{{- end }}
