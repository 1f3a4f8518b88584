#!/usr/bin/env bash
# Creates those of prometheus-operator's CRDs that the cluster lacks: from the folder
# $MONITORING_CRDS, or else as stand-ins. Each gets the label $CRD_LABEL.
#
#   monitoring-crds.sh [KIND...]
set -euo pipefail

# stand_in KIND PLURAL VERSION: stores any spec, unvalidated. A selector has one owner, as in the
# real CRD.
stand_in() {
  cat <<YAML
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: $2.monitoring.coreos.com}
spec:
  group: monitoring.coreos.com
  scope: Namespaced
  names: {kind: $1, plural: $2}
  versions:
    - name: $3
      served: true
      storage: true
      schema:
        openAPIV3Schema:
          type: object
          properties:
            spec:
              type: object
              x-kubernetes-preserve-unknown-fields: true
              properties:
                selector:
                  type: object
                  x-kubernetes-preserve-unknown-fields: true
                  x-kubernetes-map-type: atomic
YAML
}

# Takes the same arguments.
definition() {
  local file=${MONITORING_CRDS:-}/monitoring.coreos.com_$2.yaml
  if [[ -n ${MONITORING_CRDS:-} && -f $file ]]; then
    cat "$file"
  else
    echo "The $1 CRD is a stand-in." >&2
    stand_in "$@"
  fi
}

declare -A PLURAL_AND_VERSION=(
  [ServiceMonitor]="servicemonitors v1"
  [PrometheusRule]="prometheusrules v1"
  [Prometheus]="prometheuses v1"
  [PrometheusAgent]="prometheusagents v1alpha1"
  [ThanosRuler]="thanosrulers v1"
)

(($# > 0)) || set -- "${!PLURAL_AND_VERSION[@]}"
existing=$(kubectl get crds --no-headers 2>&1)
names=()
for kind; do
  read -r plural version <<<"${PLURAL_AND_VERSION[$kind]}"
  names+=("crd/$plural.monitoring.coreos.com")
  grep --quiet "^$plural.monitoring.coreos.com " <<<"$existing" && continue
  definition "$kind" "$plural" "$version" |
    kubectl label --local --filename - "${CRD_LABEL:-inferrum.dev/test=true}" --output json |
    kubectl create --filename - >/dev/null
done
kubectl wait --for=condition=Established "${names[@]}" >/dev/null
