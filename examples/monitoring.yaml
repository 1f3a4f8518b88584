# A monitor for a mesh with strict mutual TLS, fewer series, and alerts for a model that is slow to start.
apiVersion: serving.inferrum.dev/v1alpha1
kind: InferenceService
metadata: {name: chat}
spec:
  model:
    uri: pvc://models/SmolLM2-135M-Instruct
  monitoring:
    scheme: https
    tlsConfig:
      caFile: /etc/prom-certs/root-cert.pem
      certFile: /etc/prom-certs/cert-chain.pem
      keyFile: /etc/prom-certs/key.pem
      insecureSkipVerify: true
    sampleLimit: 2000
    relabelings:
      - {sourceLabels: [__meta_kubernetes_pod_node_name], targetLabel: node}
    metricRelabelings:
      - {action: drop, sourceLabels: [__name__], regex: nv_trt_llm_.*}
    alerts:
      thresholds: {noReadyPodSeconds: 900, firstTokenSeconds: 2.5}
