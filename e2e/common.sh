# What the demo, the cluster tests and the benchmarks share. Sourced, not run.
# shellcheck shell=bash disable=SC2034

cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/.." || exit
# shellcheck source=e2e/cluster/common.sh
source e2e/cluster/common.sh
# shellcheck source=e2e/lanes.sh
source e2e/lanes.sh

MODEL=HuggingFaceTB/SmolLM2-135M-Instruct
IMAGE_ARCHIVE=target/inferrum.oci.tar
RUNTIME=${BINARIES:-${CARGO_TARGET_DIR:-target}/release}/inferrum
OPERATOR=$RUNTIME-operator

innet() {
  "$CLUSTER_SCRIPTS/innet" "$@"
}

step() {
  printf '\n==> %s\n' "$*"
}

# on_exit FUNCTION: calls it however the script ends. A second Ctrl-C does not cut it short.
on_exit() {
  clean_up=$1
  trap 'exit_status=$?; trap "" HUP INT TERM PIPE; "$clean_up"' EXIT
  trap 'exit 129' HUP
  trap 'exit 130' INT
  trap 'exit 141' PIPE
  trap 'exit 143' TERM
}

# stop_jobs [SIGNAL]: stops the script's background jobs, and waits for them.
stop_jobs() {
  local job
  for job in $(jobs -p); do
    kill -s "${1:-TERM}" "$job" || true
    wait "$job" || true
  done 2>/dev/null
}

# Builds the release binaries, unless BINARIES names a folder with others.
require_binaries() {
  if [[ -z ${BINARIES:-} ]]; then
    with_progress building cargo build --release --locked
  fi
  [[ -x $RUNTIME && -x $OPERATOR ]] || die "$RUNTIME or $OPERATOR is missing"
}

require_idle_host_and_image() {
  "$CLUSTER_SCRIPTS/check.sh"
  ! is_up || die "a cluster is already up in $STATE: e2e/cluster/down.sh stops it"
  [[ -f $IMAGE_ARCHIVE && -x $RUNTIME ]] || die "$IMAGE_ARCHIVE or $RUNTIME is missing: run make image"
}

fetch_helm() {
  with_progress "installing Helm" scripts/tool.sh helm version --short
}

# Prints the model's folder.
fetch_model() {
  "$RUNTIME" download "$MODEL"
}

# The cluster's logs go with it, so a failure keeps a copy.
stop_cluster() {
  local status=${exit_status:-$?} logs=target/cluster-logs${CLUSTER_NAME:+-$CLUSTER_NAME}
  trap '' INT TERM
  stop_jobs
  if ((status != 0)) && [[ -d $STATE/log ]]; then
    rm -rf "$logs"
    cp -r "$STATE/log" "$logs" || true
    cp -r "$STATE/var-log/pods" "$logs/" 2>/dev/null || true
    echo "The cluster's logs are in $logs." >&2
  fi
  "$CLUSTER_SCRIPTS/down.sh"
}

import_image() {
  with_progress "importing $1" "$CLUSTER_SCRIPTS/innode" ctr --namespace k8s.io images import - <"$1"
}

# Starts a cluster whose node has the image, and sets $snapshot to the model's folder. The cluster
# and the script's background jobs stop when the script exits, however it exits.
start_bare_cluster() {
  # Nothing outside can be reached from the cluster's network, so downloads come first.
  step "Fetching Helm and $MODEL"
  fetch_helm
  snapshot=$(fetch_model)
  [[ -f $snapshot/config.json ]] || die "inferrum download printed '$snapshot', not a model folder"

  step "Starting a throwaway cluster"
  on_exit stop_cluster
  "$CLUSTER_SCRIPTS/up.sh"
  import_image "$IMAGE_ARCHIVE"
}

# The same, with the operator installed and the models on the node's volume.
start_cluster() {
  start_bare_cluster
  install -D --mode 644 --target-directory "$STATE/volumes/${MODEL#*/}" "$snapshot"/*
  install -D --mode 644 --target-directory "$STATE/volumes/tiny" testdata/families/llama3/*

  step "Installing the chart"
  create_restricted_namespace inferrum-system
  innet e2e/helm-install.sh
}

# Prints namespaces that enforce the `restricted` Pod Security level.
restricted_namespaces() {
  printf -- '---
apiVersion: v1
kind: Namespace
metadata:
  name: %s
  labels: {pod-security.kubernetes.io/enforce: restricted}
' "$@"
}

create_restricted_namespace() {
  restricted_namespaces "$1" | innet kubectl create --filename -
}
