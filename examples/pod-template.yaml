# Anything that a pod can say goes into podTemplate. The model's container is named runtime.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: tuned
spec:
  model:
    uri: pvc://models/SmolLM2-135M-Instruct
  engine:
    # Flags of inferrum serve that have no field.
    args: [--client-timeout=300]
  monitoring:
    alerts:
      labels: {team: search}
  podTemplate:
    metadata:
      labels: {team: search}
    spec:
      nodeSelector: {kubernetes.io/os: linux}
      tolerations: [{key: dedicated, operator: Exists}]
      containers:
        - name: runtime
          # Each flag of inferrum serve is also a variable.
          env: [{name: INFERRUM_MAX_QUEUED_REQUESTS, value: "64"}]
