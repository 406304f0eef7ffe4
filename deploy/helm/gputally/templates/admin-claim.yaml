{{- include "gputally.adminClaim" . }}
