#!/usr/bin/env bash
# Checks the CRDs, the chart, the examples and the operator on several versions of Kubernetes: by
# default the oldest that the chart admits, and the newest. Needs no node and no root.
#
#   versions.sh [VERSION...]
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"

OLDEST=1.30.3
NEWEST=1.34.3

grep --quiet --fixed-strings "kubeVersion: \">=${OLDEST%.*}.0-0\"" charts/inferrum/Chart.yaml ||
  die "the chart's kubeVersion does not start at Kubernetes ${OLDEST%.*}, the oldest that is tested"
(($# > 0)) || set -- "$OLDEST" "$NEWEST"

require_binaries
on_exit stop_lanes
for version; do
  start_lane "$version" e2e/versions/check.sh "$version"
done
await_lanes
