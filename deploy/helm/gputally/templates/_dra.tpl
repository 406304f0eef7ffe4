{{/* The newest that the cluster serves. */}}
{{- define "gputally.draApiVersion" -}}
{{- $version := (.Values.dra).apiVersion -}}
{{- range list "resource.k8s.io/v1" "resource.k8s.io/v1beta2" "resource.k8s.io/v1beta1" -}}
  {{- if and (not $version) ($.Capabilities.APIVersions.Has .) }}{{ $version = . }}{{ end -}}
{{- end -}}
{{- $version | default "resource.k8s.io/v1" -}}
{{- end }}

{{/*
A ResourceClaimTemplate; takes the root, a word for its name, and its requests. Its spec cannot be
changed, so its name changes with the requests.
*/}}
{{- define "gputally.claimTemplate" -}}
{{- $version := include "gputally.draApiVersion" .root -}}
apiVersion: {{ $version }}
kind: ResourceClaimTemplate
metadata:
  name: {{ include "gputally.fullname" .root }}-{{ .word }}-{{ toJson .requests | sha256sum | trunc 6 }}
  namespace: {{ .root.Release.Namespace | quote }}
  labels:
    {{- include "gputally.labels" .root | nindent 4 }}
spec:
  spec:
    devices:
      requests:
        {{- range $index, $request := .requests }}
        - name: gpus-{{ $index }}
          {{- ternary $request (dict "exactly" $request) (hasSuffix "/v1beta1" $version) | toYaml | nindent 10 }}
        {{- end }}
{{- end }}

{{/* The agent's, or nothing. Admin access shows it every device, and takes none from the tenants. */}}
{{- define "gputally.adminClaim" -}}
{{- if (.Values.dra).adminAccess -}}
{{- $requests := list -}}
{{- range required "dra.deviceClassNames: name a class, such as gpu.nvidia.com" .Values.dra.deviceClassNames -}}
  {{- $requests = append $requests (dict "deviceClassName" . "allocationMode" "All" "adminAccess" true) -}}
{{- end -}}
{{- include "gputally.claimTemplate" (dict "root" . "word" "admin" "requests" $requests) -}}
{{- end -}}
{{- end }}
