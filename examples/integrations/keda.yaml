# Scales by the requests in the engine: one pod for every 32 that run or wait. The queue alone would
# fall to zero whenever there are enough pods.
# Needs the CRDs of KEDA, which the tests lack.
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata:
  name: chat
spec:
  scaleTargetRef:
    apiVersion: serving.inferrum.dev/v1alpha1
    kind: InferenceService
    name: chat
  # With no pod, there is no metric to scale up by.
  minReplicaCount: 1
  maxReplicaCount: 8
  triggers:
    - type: prometheus
      metadata:
        serverAddress: http://prometheus-operated.monitoring.svc:9090
        # A request whose prompt is in a prefill pool shows in the gauges of both roles.
        query: |
          sum(vllm:num_requests_waiting{namespace="default", inferenceservice="chat", role="serve"})
          + sum(vllm:num_requests_running{namespace="default", inferenceservice="chat", role="serve"})
        threshold: "32"
        # Or KEDA would take missing metrics for no load, and scale down.
        ignoreNullValues: "false"
