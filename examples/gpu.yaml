# Asking for a GPU selects the CUDA image and the CUDA device. A MIG slice does too, such as
# nvidia.com/mig-3g.40gb. The model's weights take 16 GB of the GPU's memory.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: llama
spec:
  model:
    uri: hf://meta-llama/Llama-3.1-8B-Instruct
    # kubectl create secret generic hub --from-literal=HF_TOKEN=...
    secretRef:
      name: hub
  resources:
    # Room on the node for the download, which goes into an emptyDir.
    requests:
      ephemeral-storage: 20Gi
    limits:
      nvidia.com/gpu: 1
  engine:
    maxModelLen: 8192
