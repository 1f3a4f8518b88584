# Chart values for a cluster in which teams write their own InferenceServices.
watchNamespaces: [default]
replicas: 2
topologySpreadConstraints:
  - {maxSkew: 1, topologyKey: kubernetes.io/hostname, whenUnsatisfiable: ScheduleAnyway}
admissionPolicy:
  enabled: true
  allowedImages: ["registry.example/approved/*"]
  allowedServiceAccounts: [model-reader]
