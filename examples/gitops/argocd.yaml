# The operator, and a folder of InferenceServices, from your own repository.
# Needs the CRDs of Argo CD, which the tests lack.
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: inferrum
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example/platform.git
    targetRevision: main
    path: charts/inferrum
    helm:
      valuesObject:
        image: {repository: registry.example/inferrum, tag: 0.1.0}
  destination: {server: "https://kubernetes.default.svc", namespace: inferrum-system}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
---
apiVersion: argoproj.io/v1alpha1
kind: Application
metadata:
  name: models
  namespace: argocd
spec:
  project: default
  source:
    repoURL: https://git.example/platform.git
    targetRevision: main
    path: models
  destination: {server: "https://kubernetes.default.svc", namespace: models}
  syncPolicy:
    automated: {prune: true, selfHeal: true}
    syncOptions: [CreateNamespace=true]
    # Until the CRD is there.
    retry: {limit: 10}
