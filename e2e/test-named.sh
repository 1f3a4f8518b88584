#!/usr/bin/env bash
# Runs the portable tests and the demo on a throwaway cluster as if it were someone else's, and
# checks that they leave it as it was, however they end. test.sh runs it.
#
#   test-named.sh TEST...
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/named/throwaway.sh
source e2e/named/throwaway.sh

# Makes the current context one whose server only records that it was contacted.
set_decoy() {
  python3 -c '
import socket
listener = socket.create_server(("127.0.0.1", 0))
print(listener.getsockname()[1], flush=True)
while True:
    with listener.accept()[0]:
        print("contacted", flush=True)' >"$STATE/decoy" &
  wait_for 30 "the decoy" test -s "$STATE/decoy"
  kubectl config set-cluster decoy --server "http://127.0.0.1:$(<"$STATE/decoy")"
  kubectl config set-context decoy --cluster decoy
  kubectl config use-context decoy
  export HELM_KUBECONTEXT=decoy
} >/dev/null

# Prints the kubeconfig's digest, and what must be the same afterwards, with the version of each.
inventory() {
  local columns=KIND:.kind,NAMESPACE:.metadata.namespace,NAME:.metadata.name,UID:.metadata.uid
  sha256sum "$KUBECONFIG"
  innet kubectl get --all-namespaces --no-headers \
    --output "custom-columns=$columns,VERSION:.metadata.resourceVersion" \
    "namespaces,crds,clusterroles,clusterrolebindings,persistentvolumes,roles,rolebindings,configmaps,secrets,services$1"
}

# leaves_no_trace COMMAND...: $their_kinds lists more kinds to compare.
leaves_no_trace() {
  inventory "${their_kinds:-}" >"$STATE/before"
  "$@"
  inventory "${their_kinds:-}" | diff "$STATE/before" - || die "the cluster has changed, as above"
  ! grep --quiet contacted "$STATE/decoy" || die "the current context was contacted"
}

# demo_fails_with TEXT [NAME=VALUE...]
demo_fails_with() {
  local output
  ! output=$(env "${@:2}" e2e/demo.sh 2>&1) || die "the demo did not fail: $output"
  [[ $output == *"$1"* ]] || die "the demo failed without saying '$1': $output"
}

demo_answers_and_is_scraped() {
  e2e/demo.sh | tee "$STATE/demo.log"
  grep --quiet '^Kubernetes is ' "$STATE/demo.log" || die "the demo printed no answer"
  grep --quiet --extended-regexp '^chat +True +Serving .* Scraped ' "$STATE/demo.log" ||
    die "the demo did not show Scraped"
}

demo_cleans_up_after_ctrl_c() {
  local demo status=0
  # As in a terminal, it is a process group of its own, and SIGINT is not ignored.
  set -m
  env --default-signal=INT e2e/demo.sh &>"$STATE/log/interrupted-demo.log" &
  demo=$!
  set +m
  wait_for 300 "the demo's service" grep --quiet "Starting a Prometheus" "$STATE/log/interrupted-demo.log"
  kill -INT -- "-$demo"
  wait "$demo" || status=$?
  ((status == 130)) || die "the interrupted demo ended with status $status"
}

# An installation with a service, which others must leave alone.
install_theirs() {
  innet "$CLUSTER_SCRIPTS/monitoring-crds.sh"
  create_restricted_namespace inferrum-system
  innet e2e/helm-install.sh >/dev/null
  innet kubectl patch --local --filename examples/chat.yaml --type merge --output json \
    --patch '{"spec": {"replicas": 0}}' | innet kubectl create --filename -
  innet kubectl wait --for=condition=Ready inferenceservice/chat --timeout 2m
}

start_named_throwaway_cluster
set_decoy

step "The portable tests, on a cluster with no CRD"
innet kubectl delete crds --all >/dev/null
leaves_no_trace e2e/test.sh "$@"

step "A wrong context, and wrong images"
leaves_no_trace demo_fails_with misspelt KUBE_CONTEXT=misspelt
leaves_no_trace demo_fails_with "nor can pull IMAGE=localhost/absent:1" IMAGE=localhost/absent:1
leaves_no_trace demo_fails_with "inferrum-operator pod keeps crashing" IMAGE="$PROMETHEUS_IMAGE"

step "The demo, interrupted"
leaves_no_trace demo_cleans_up_after_ctrl_c

step "Beside an operator that serves every namespace"
install_theirs
leaves_no_trace demo_fails_with "inferrum-system/inferrum-operator serves every namespace"

step "The demo, beside an operator that serves one namespace"
innet e2e/helm-install.sh --set 'watchNamespaces={default}' >/dev/null
their_kinds=,inferenceservices leaves_no_trace demo_answers_and_is_scraped

step "Beside that operator, on a cluster that lacks a monitoring CRD"
innet kubectl delete crd prometheusrules.monitoring.coreos.com >/dev/null
leaves_no_trace demo_fails_with "lacks the PrometheusRule CRD"

kubectl get --raw /version &>/dev/null || true
grep --quiet contacted "$STATE/decoy" || die "the decoy would not have noticed a contact"
