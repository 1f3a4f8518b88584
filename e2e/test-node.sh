#!/usr/bin/env bash
# Runs tests that need the node, or the whole cluster, on a throwaway one. test.sh runs it.
#
#   test-node.sh TEST...
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/harness.sh
source e2e/harness.sh

require_idle_host_and_image
build_harness
start_cluster

if [[ $* == *sources::* ]]; then
  with_progress "installing SeaweedFS" scripts/tool.sh weed version
fi
if [[ $* == *gpu::* || $* == *cuda_image::* ]]; then
  step "Building and importing the CUDA image"
  with_progress "building the emulator" runtime/cuda/emulator/build.sh
  with_progress "packing the CUDA image" scripts/image.sh cuda --uncompressed "$STATE/cuda.tar"
  import_image "$STATE/cuda.tar"
  rm "$STATE/cuda.tar"
fi

step "Running $# tests"
TEST_RUNTIME=$RUNTIME innet "$TEST_HARNESS" --test-threads "$TEST_THREADS" --exact "$@"
