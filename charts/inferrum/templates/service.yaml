# The operator makes a ServiceMonitor and a PrometheusRule for it, whenever the cluster has those kinds.
apiVersion: v1
kind: Service
metadata:
  name: {{ include "inferrum.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels: {{- include "inferrum.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "inferrum.selectorLabels" . | nindent 4 }}
  ports:
    - {name: health, port: 8081, targetPort: health}
