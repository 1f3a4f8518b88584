#!/usr/bin/env bash
# Starts a one-node Kubernetes cluster in namespaces of its own. See docs/cluster.md.
set -euo pipefail
umask 022
# shellcheck source=e2e/cluster/common.sh
source "$(dirname "$0")/common.sh"

# The node's root cannot read a checkout in someone's home, so it gets copies.
lay_out_state() {
  rm -rf --one-file-system "$STATE"
  mkdir -p "$STATE"/{log,scripts,var-lib,var-log,volumes}
  cp -r "$CLUSTER_SCRIPTS/config" "$STATE/"
  cp -r "$CLUSTER_SCRIPTS"/{common.sh,node} "$STATE/scripts/"
  chown -R "$NODE_ROOT_UID:$NODE_ROOT_UID" "$STATE"/*/
}

has_own_user_namespace() {
  [[ $(readlink "/proc/$1/ns/user") != "$(readlink /proc/self/ns/user)" ]]
}

start_node() {
  # Only a process outside a user namespace can map a range of ids into it, so a placeholder
  # holds the namespace open until the node has joined.
  unshare --user sleep 30 &
  local placeholder=$!
  wait_for 10 "a user namespace" has_own_user_namespace "$placeholder"
  echo "0 $NODE_ROOT_UID 65536" >"/proc/$placeholder/uid_map"
  echo "0 $NODE_ROOT_UID 65536" >"/proc/$placeholder/gid_map"

  env -i -C / PATH="$NODE_PATH" HOME=/run CLUSTER_DIR="$CLUSTER_DIR" \
    CLUSTER_NAME="${CLUSTER_NAME:-}" CONTROL_PLANE_ONLY="${CONTROL_PLANE_ONLY:-}" \
    setsid nsenter --target "$placeholder" --user \
    unshare --mount --net --pid --uts --ipc --cgroup --fork --kill-child --mount-proc \
    bash "$STATE/scripts/node/init.sh" </dev/null >"$STATE/log/init.log" 2>&1 &
  # If this script fails or is interrupted, --kill-child ends the node along with its parent.
  parent=$!
  trap 'kill -KILL "$parent" 2>/dev/null' EXIT
  local pid
  wait_for 10 "the node's first process (see $STATE/log/init.log)" pgrep --parent "$parent"
  pid=$(pgrep --parent "$parent")
  echo "$pid $(start_time "$pid")" >"$STATE/pid"
  kill "$placeholder"
}

api_server_answers_or_node_died() {
  ! is_up || "$innet" kubectl get --raw /readyz
}

innet=$CLUSTER_SCRIPTS/innet
"$CLUSTER_SCRIPTS/check.sh"
mkdir -p "$CLUSTER_DIR"
exec 9>"$CLUSTER_DIR/lock"
flock 9
! is_up || die "a cluster is already up in $STATE: e2e/cluster/down.sh stops it"
with_progress "installing the cluster's programs" "$CLUSTER_SCRIPTS/install-tools.sh" 9>&-
lay_out_state
start_node 9>&-
exec 9>&-

wait_for 120 "the API server" api_server_answers_or_node_died
is_up || die "the node did not start: $(tail "$STATE/log/init.log")"
wait_for 60 "the controller manager" "$innet" kubectl get serviceaccount default
if [[ -z ${CONTROL_PLANE_ONLY:-} ]]; then
  wait_for 90 "the node" "$innet" kubectl wait --for=condition=Ready node/node1 --timeout=2s
  wait_for 60 kube-proxy "$innet" curl --silent --show-error --fail --max-time 1 \
    --cacert "$STATE/config/pki/ca.crt" https://10.96.0.1/readyz
  wait_for 60 DNS "$CLUSTER_SCRIPTS/innode" timeout 2 getent hosts kubernetes.default.svc.cluster.local
fi
"$innet" "$CLUSTER_SCRIPTS/monitoring-crds.sh"
trap - EXIT
echo "The cluster is up after $SECONDS s."
