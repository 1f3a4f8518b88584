# A GPU through dynamic resource allocation.
# Needs Kubernetes 1.34 and NVIDIA's DRA driver.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: one-gpu
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: gpu.nvidia.com
---
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
spec:
  model:
    uri: pvc://models/SmolLM2-135M-Instruct
  resources:
    claims:
      - name: gpu
        resourceClaimTemplateName: one-gpu
