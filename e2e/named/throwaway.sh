# The throwaway cluster, made to look like one that a user names. Sourced, not run.
# shellcheck shell=bash disable=SC2154 # e2e/common.sh sets $snapshot

HUB_ADDRESS=10.200.0.1
HUB_PORT=8080

import_prometheus_image() {
  install -D "$TOOLS/conda/bin/prometheus" "$STATE/prometheus-image/bin/prometheus"
  scripts/oci.py "$STATE/prometheus-image" "$STATE/prometheus.tar" --uncompressed \
    --name "$PROMETHEUS_IMAGE" --entrypoint /bin/prometheus --user 65534:65534
  import_image "$STATE/prometheus.tar"
}

# The cluster has no route out, so its pods download the model from a mirror on the node.
start_hub_mirror() {
  "$CLUSTER_SCRIPTS/innet" e2e/hub.py "$MODEL" "$snapshot" --host "$HUB_ADDRESS" --port "$HUB_PORT" \
    &>"$STATE/log/hub.log" &
  cat >"$CHART_VALUES" <<YAML
runtime:
  podTemplate:
    spec:
      containers:
        - name: runtime
          env: [{name: HF_ENDPOINT, value: "http://$HUB_ADDRESS:$HUB_PORT"}]
YAML
}

# Only the API server can be reached from this host, on loopback, as with kind.
publish_api_server() {
  "$CLUSTER_SCRIPTS/publish.py" "$CLUSTER_SCRIPTS/innet" >"$STATE/port" 2>"$STATE/log/publish.log" &
  wait_for 30 "the API server's port" test -s "$STATE/port"
  install --mode 600 "$STATE/config/super-admin.conf" "$KUBECONFIG"
  kubectl config set-cluster kubernetes --server "https://127.0.0.1:$(<"$STATE/port")" \
    --tls-server-name kubernetes
  kubectl config rename-context "$(kubectl config current-context)" "$KUBE_CONTEXT"
} >/dev/null

# Exports all that a user would set for the scripts of this folder.
start_named_throwaway_cluster() {
  require_idle_host_and_image
  start_bare_cluster
  export PATH=$TOOLS/conda/bin:$PATH KUBECONFIG=$STATE/kubeconfig KUBECACHEDIR=$STATE/kubectl-cache
  export KUBE_CONTEXT=throwaway CHART_VALUES=$STATE/values.yaml
  export IMAGE=localhost/inferrum:dev PROMETHEUS_IMAGE=localhost/prometheus:dev
  import_prometheus_image
  start_hub_mirror
  publish_api_server
}
