{{- if gt (int .Values.replicas) 1 }}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "inferrum.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "inferrum.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "inferrum.selectorLabels" . | nindent 6 }}
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
{{- end }}
