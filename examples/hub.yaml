# Each pod downloads the model when it starts. Only spec.model.uri is required.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: smollm2
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct@main
    name: HuggingFaceTB/SmolLM2-135M-Instruct
    # kubectl create secret generic hub --from-literal=HF_TOKEN=...
    # A public model needs no Secret.
    secretRef:
      name: hub
  replicas: 1
  resources:
    requests: {cpu: 250m, memory: 1Gi, ephemeral-storage: 1Gi}
    limits: {memory: 1.5Gi}
  engine:
    maxModelLen: 2048
    maxNumSeqs: 16
    maxNumBatchedTokens: 256
    kvCacheMemory: 0.25Gi
    prefixCaching: false
  monitoring:
    interval: 30s
    labels:
      release: kube-prometheus-stack
  rollout:
    drainSeconds: 60
