#!/usr/bin/env bash
# `make test`: every check, in two lanes. The cluster tests mostly wait, so the others run beside them.
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/../e2e/common.sh"

# A named cluster can run only some of the cluster tests, which is not enough for CI.
[[ -z ${CI:-} ]] || unset KUBE_CONTEXT
make=(make --no-print-directory --keep-going)
on_exit stop_lanes

# Nearly every check needs the binaries, the models or the emulator.
start_lane build "${make[@]}" test-model
start_lane emulator "${make[@]}" emulator
await_lanes

start_lane clusters "${make[@]}" test-cluster test-versions
# Clippy holds Cargo's lock for minutes. Two slow targets go first, so that the other lane has
# started its tests by then.
start_lane host "${make[@]}" test-emulator test-gpu-kit lint test-unit test-fuzz test-clients
await_lanes
