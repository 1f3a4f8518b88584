# The operator, and a folder of InferenceServices, from your own repository. Flux reads kstatus, so
# it needs no health check.
# Needs the CRDs of Flux, which the tests lack.
apiVersion: helm.toolkit.fluxcd.io/v2
kind: HelmRelease
metadata:
  name: inferrum
  namespace: flux-system
spec:
  interval: 10m
  releaseName: inferrum
  targetNamespace: inferrum-system
  install: {createNamespace: true}
  chart:
    spec:
      chart: ./charts/inferrum
      reconcileStrategy: Revision
      sourceRef: {kind: GitRepository, name: flux-system}
  values:
    image: {repository: registry.example/inferrum, tag: 0.1.0}
---
apiVersion: kustomize.toolkit.fluxcd.io/v1
kind: Kustomization
metadata:
  name: models
  namespace: flux-system
spec:
  interval: 10m
  # Until the CRD is there.
  retryInterval: 30s
  sourceRef: {kind: GitRepository, name: flux-system}
  path: ./models
  # Flux has no default namespace. It must exist, or be among the files.
  targetNamespace: models
  prune: true
  wait: true
  # Long enough for a download.
  timeout: 30m
