{{- if (.Values.dcgmService).selector }}
{{- if .Values.dcgmUrl }}
{{- fail "dcgmUrl and dcgmService.selector are both set; keep one" }}
{{- end }}
{{- /* dcgm-exporter's own Service reaches any node's. This one reaches only the caller's. */}}
apiVersion: v1
kind: Service
metadata:
  name: {{ include "gputally.fullname" . }}-dcgm
  {{- include "gputally.placed" (list . .Values.dcgmService) | nindent 2 }}
spec:
  internalTrafficPolicy: Local
  selector:
    {{- toYaml .Values.dcgmService.selector | nindent 4 }}
  ports:
    - {name: dcgm, port: {{ .Values.dcgmService.port | default 9400 }}}
{{- end }}
