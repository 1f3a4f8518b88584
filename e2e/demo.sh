#!/usr/bin/env bash
# `make demo`: on the cluster that KUBE_CONTEXT names, else on a throwaway one, else on this host.
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/named/throwaway.sh
source e2e/named/throwaway.sh

[[ -z ${KUBE_CONTEXT:-} ]] || exec e2e/named/demo.sh

if ! "$CLUSTER_SCRIPTS/check.sh"; then
  echo "To use a cluster of your own: make demo KUBE_CONTEXT=NAME IMAGE=IMAGE (see docs/cluster.md)."
  echo "Serving the model on this host instead, without Kubernetes or Prometheus."
  exec e2e/demo-local.sh
fi

step "Building the image"
require_binaries
with_progress "packing the image" scripts/image.sh
start_named_throwaway_cluster
e2e/named/demo.sh
step "Taking the cluster down"
