# A mixture of experts on four GPUs of one node. Each GPU is a rank, with its own requests and KV
# cache and a quarter of the experts. The weights are 61 GB in all, and take about 18 GB of each GPU.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: qwen
spec:
  model:
    uri: hf://Qwen/Qwen3-30B-A3B
  resources:
    # Room on the node for the download, which goes into an emptyDir.
    requests:
      ephemeral-storage: 70Gi
    limits:
      nvidia.com/gpu: 4
  engine:
    # attentionDP defaults to the number of GPUs.
    maxModelLen: 32768
    # For each rank.
    maxNumSeqs: 256
