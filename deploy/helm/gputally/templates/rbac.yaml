{{- if .Values.serviceAccount.create }}
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ include "gputally.serviceAccountName" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "gputally.labels" . | nindent 4 }}
  {{- with .Values.serviceAccount.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
{{- if .Values.rbac.create }}
{{- $resources := list "pods" "nodes" }}
{{- range (.Values.config).tenants }}
{{- if or .namespace_label .namespace_annotation }}
{{- $resources = append $resources "namespaces" | uniq }}
{{- end }}
{{- end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ include "gputally.fullname" . }}
  labels:
    {{- include "gputally.labels" . | nindent 4 }}
rules:
  - apiGroups: [""]
    resources: {{ toJson $resources }}
    verbs: [get, list, watch]
  - apiGroups: [resource.k8s.io]
    resources: [resourceslices, resourceclaims]
    verbs: [get, list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ include "gputally.fullname" . }}
  labels:
    {{- include "gputally.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: {{ include "gputally.fullname" . }}
subjects:
  - kind: ServiceAccount
    name: {{ include "gputally.serviceAccountName" . }}
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
