# Two pods stream tokens while a third computes their long prompts, each on a GPU of its own.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: split
spec:
  model:
    uri: hf://Qwen/Qwen3-8B
  replicas: 2
  resources:
    # Room on the node for the download, which goes into an emptyDir.
    requests:
      ephemeral-storage: 20Gi
    limits:
      nvidia.com/gpu: 1
  engine:
    maxModelLen: 32768
  prefill:
    replicas: 1
    # The pool inherits resources. Its own engine replaces the whole of the one above.
    engine:
      maxModelLen: 32768
      # No stream waits for this pod's steps, so they can be long.
      maxNumBatchedTokens: 16384
