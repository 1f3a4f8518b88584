# For Google's Managed Service for Prometheus: scrapes every service of this namespace, with the
# labels that the dashboard uses.
# Needs the CRDs of GKE's managed collection, which the tests lack.
apiVersion: monitoring.googleapis.com/v1
kind: PodMonitoring
metadata:
  name: inferrum
spec:
  selector:
    matchLabels: {app.kubernetes.io/managed-by: inferrum-operator}
  endpoints: [{port: http, interval: 15s}]
  targetLabels:
    fromPod:
      - {from: serving.inferrum.dev/service, to: inferenceservice}
      - {from: serving.inferrum.dev/role, to: role}
