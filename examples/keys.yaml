# Each entry of the Secret is a key, and usage is counted by the entry's name:
#   kubectl create secret generic chat-keys --from-literal=search-1="$(openssl rand -hex 24)"
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata:
  name: chat
  labels: {team: search}
spec:
  model:
    uri: pvc://models/SmolLM2-135M-Instruct
  apiKeysSecretRef: {name: chat-keys}
  service:
    type: LoadBalancer
    loadBalancerSourceRanges: [10.0.0.0/8]
