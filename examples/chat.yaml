apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model:
    uri: hf://HuggingFaceTB/SmolLM2-135M-Instruct
