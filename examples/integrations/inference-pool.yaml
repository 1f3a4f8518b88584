# Puts a service's pods behind a Gateway. The endpoint picker, installed separately, reads their
# vllm: metrics. Before version 1.3, give it
# --kv-cache-usage-percentage-metric=vllm:kv_cache_usage_perc.
# Needs the CRDs of the Gateway API and its inference extension, which the tests lack.
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  name: chat
spec:
  selector:
    matchLabels:
      serving.inferrum.dev/service: chat
      # The pods of a prefill pool take no requests from clients.
      serving.inferrum.dev/role: serve
  targetPorts: [{number: 8000}]
  endpointPickerRef:
    name: chat-epp
    port: {number: 9002}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  name: chat
spec:
  parentRefs: [{name: inference-gateway}]
  rules:
    - backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: chat}]
      # No limit. Gateways that are built on Envoy would otherwise cut a reply after 15 s.
      timeouts: {request: 0s}
