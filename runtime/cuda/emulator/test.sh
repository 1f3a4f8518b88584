#!/usr/bin/env bash
# Tests the emulator, and the product's ptx.cuh against NVIDIA's own wrappers.
set -euo pipefail
# shellcheck source=runtime/cuda/emulator/packages.sh
source "$(dirname "$(readlink -f "$0")")/packages.sh"

libraries=$(./build.sh --tests)
programs=$repository/target/cuda-emulator-build
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
# Many tests abort on purpose.
ulimit -c 0

# The libraries also run in an image that holds little else.
if readelf --dynamic "$libraries"/*.so | grep NEEDED | grep -vE '\[(libc|libm|libgcc_s|ld-linux-x86-64)\.'; then
  echo "The emulator may link only glibc and libgcc_s." >&2
  exit 1
fi

nvrtc=$(package nvrtc)
find_headers runtime nvcc cccl cutlass

# The three parts run side by side, since each uses one core at most.
parts=()
for architecture in sm_80 sm_90; do
  LD_LIBRARY_PATH=$nvrtc/lib "$programs/compare-wrappers" tests/wrappers/wrappers.cu \
    "--gpu-architecture=$architecture" --std=c++17 --device-as-default-execution-space \
    -I../kernels "${includes[@]/#-isystem/-I}" &
  parts+=($!)
done

# A copy shows that they work anywhere, and starts with an empty cache.
cp --no-dereference "$libraries"/lib* tests/kernels.cu "$scratch"
status=0
env --ignore-environment --chdir "$scratch" PATH="$PATH" LD_LIBRARY_PATH="$scratch" \
  "$programs/self-test" || status=1
for part in "${parts[@]}"; do
  wait "$part" || status=1
done
exit "$status"
