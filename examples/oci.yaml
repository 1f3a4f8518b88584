# The model is the folder /models of an image, mounted as an image volume.
# Needs Kubernetes 1.33, the ImageVolume feature gate and a container runtime that supports it.
# The gate exists from 1.31, but there the restricted Pod Security level refuses such a volume.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: from-image
spec:
  model:
    uri: oci://registry.example/models/llama:3.1
  podTemplate:
    spec:
      imagePullSecrets: [{name: registry}]
