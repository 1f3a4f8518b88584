#!/usr/bin/env bash
# The main job, on the cluster that KUBE_CONTEXT names: apply an InferenceService, stream an answer,
# and read that request's metrics back from Prometheus.
set -euo pipefail
# shellcheck source=e2e/named/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/demo-common.sh
source e2e/demo-common.sh

PROMETHEUS_IMAGE=${PROMETHEUS_IMAGE:-prom/prometheus:v2.55.1}

# It scrapes what the service's ServiceMonitor asks for, as one run by prometheus-operator would.
start_prometheus() {
  wait_for 120 "the ServiceMonitor" kubectl get servicemonitor/chat
  kubectl get servicemonitor/chat --output json | e2e/cluster/scrape_config.py >"$work/config.json"
  kubectl create configmap prometheus --from-file "$work/config.json" >/dev/null
  sed "s|PROMETHEUS_IMAGE|$PROMETHEUS_IMAGE|" e2e/named/prometheus.yaml |
    kubectl create --filename - >/dev/null
  await_pod prometheus PROMETHEUS_IMAGE
}

# Prints a condition of the service, as `True/Serving: 1 of 1 pods are ready`.
condition() {
  kubectl get inferenceservice/chat \
    --output "jsonpath={range .status.conditions[?(@.type=='$1')]}{.status}/{.reason}: {.message}{end}"
}

condition_is() {
  local found
  found=$(condition "$1")
  echo "$found"
  [[ $found == "$2"* ]]
}

is_ready_or_stalled() {
  condition_is Stalled True >/dev/null || condition_is Ready True
}

# forward SERVICE PORT: sets $url. Most hosts have no route to a Service's address.
forward() {
  local log=$work/forward-$1.log
  kubectl port-forward --address 127.0.0.1 "service/$1" ":$2" >"$log" 2>&1 &
  wait_for 60 "a port to $1" grep --quiet '^Forwarding from' "$log"
  url=http://$(grep --only-matching --max-count 1 '127\.0\.0\.1:[0-9]*' "$log")
}

# Prints the samples of a query, one a line. Fails if there are none.
query() {
  fetch --data-urlencode "query=$1" "$url/api/v1/query" | python3 -c '
import json, sys
samples = json.load(sys.stdin)["data"]["result"]
for name, value in sorted((it["metric"]["__name__"], float(it["value"][1])) for it in samples):
    print(f"{name:44} {value:.4g}")
sys.exit(not samples)'
}

enter_cluster demo
restricted_namespaces "$run" | create_labelled
kubectl config set-context --current --namespace "$run" >/dev/null
create_missing_crds ServiceMonitor PrometheusRule
install_operator "$run" --set "prometheus.url=http://prometheus.$run.svc:9090,prometheus.readSelectors=false"

step "Applying examples/chat.yaml"
cat examples/chat.yaml
echo
kubectl apply --filename examples/chat.yaml

step "Starting a Prometheus, while the pod downloads the model"
start_prometheus
wait_for 1800 "the model" is_ready_or_stalled
condition_is Ready True || die "The service cannot start."

step "$QUESTION"
forward chat 8000
ask "$url"

step "That request, as Prometheus scraped it"
forward prometheus 9090
wait_for 120 "Prometheus to scrape the request" \
  query 'vllm:request_success_total{inferenceservice="chat"} > 0'
query "{__name__=~\"vllm:($DEMO_FAMILIES)\", inferenceservice=\"chat\"} > 0"

step "What the operator reports"
wait_for 120 "the operator to see the samples" condition_is MetricsExported True/Scraped
kubectl get inferenceservices
echo "MetricsExported is $(condition MetricsExported)"
