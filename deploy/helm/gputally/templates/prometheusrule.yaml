{{- if .Values.prometheusRule.enabled }}
{{- $values := .Values.prometheusRule }}
{{- $groups := list }}
{{- $alerts := list }}
{{- range $group := (.Files.Get "files/rules.yaml" | fromYaml).groups }}
  {{- $rules := list }}
  {{- range $rule := $group.rules }}
    {{- if $rule.alert }}
      {{- $alerts = append $alerts $rule.alert }}
      {{- $_ := mergeOverwrite $rule.labels ($values.alertLabels | default dict) }}
      {{- with $values.runbookUrl }}
        {{- $_ := set $rule.annotations "runbook_url" (printf "%s#%s" . (lower $rule.alert)) }}
      {{- end }}
    {{- end }}
    {{- if not (has $rule.alert $values.disabled) }}
      {{- $rules = append $rules $rule }}
    {{- end }}
  {{- end }}
  {{- if $rules }}
    {{- $groups = append $groups (set $group "rules" $rules) }}
  {{- end }}
{{- end }}
{{- range $values.disabled }}
  {{- if not (has . $alerts) }}
    {{- fail (printf "prometheusRule.disabled: there is no alert %s; choose from %s" . (join ", " $alerts)) }}
  {{- end }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "gputally.fullname" . }}
  {{- include "gputally.placed" (list . $values) | nindent 2 }}
spec:
  groups:
    {{- toYaml $groups | nindent 4 }}
{{- end }}
