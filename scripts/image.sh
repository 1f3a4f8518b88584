#!/usr/bin/env bash
# Packs the release binaries into target/inferrum.oci.tar, without a container daemon.
# With `cuda`, packs them with NVIDIA's libraries into target/inferrum-cuda.oci.tar. With
# `--uncompressed ARCHIVE` after that, it spares the tests the time to compress and expand them.
# BINARIES names another folder with the binaries.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")/.."

case $* in
  "") ;;
  cuda) cuda_output=(target/inferrum-cuda.oci.tar --max-megabytes 1200 --cache target/inferrum-cuda.layers) ;;
  "cuda --uncompressed ${3:-}") cuda_output=("$3" --max-megabytes 1800 --uncompressed) ;;
  *)
    echo "usage: $0 [cuda [--uncompressed ARCHIVE]]" >&2
    exit 2
    ;;
esac

mkdir -p target
# Not in /tmp, which may be memory and too small for NVIDIA's libraries.
work=$(mktemp -d target/image.XXXXXX)
trap 'rm -rf "$work"' EXIT

binaries=${BINARIES:-${CARGO_TARGET_DIR:-target}/release}
# The user, the entry point and the environment are the Dockerfile's, which gives the reasons.
settings=(--user 65532:65532 --entrypoint /usr/local/bin/inferrum --env PATH=/usr/local/bin)

if [[ ${1:-} == cuda ]]; then
  scripts/rootfs.sh "$binaries" "$work/root" "$work/nvidia"
  # NVIDIA's layer is the lower one, so a node that has it unpacked keeps it across upgrades.
  scripts/oci.py "$work/nvidia" "$work/root" "${cuda_output[@]}" --name localhost/inferrum:dev-cuda \
    "${settings[@]}" --env LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/lib64 \
    --env NVIDIA_DRIVER_CAPABILITIES=compute,utility
else
  scripts/rootfs.sh "$binaries" "$work/root"
  scripts/oci.py "$work/root" target/inferrum.oci.tar \
    --name localhost/inferrum:dev --max-megabytes 60 "${settings[@]}"
fi
