{{- if .Values.dashboard.enabled }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Values.dashboard.namespace | default .Release.Namespace | quote }}
  labels: {{- include "inferrum.labels" . | fromYaml | merge (deepCopy .Values.dashboard.labels) | toYaml | nindent 4 }}
data:
  inferrum.json: {{ .Files.Get "files/dashboard.json" | quote }}
  inferrum-services.json: {{ .Files.Get "files/services-dashboard.json" | quote }}
{{- end }}
