#!/usr/bin/env bash
# Unpacks target/inferrum-gpu-kit.tar.gz outside the checkout, and tests it there.
#
#   [PYTHON=...] gpu-kit/test.sh [ARGUMENT OF UNITTEST...]
#
# It rehearses with a Python that has no packages, unless PYTHON names one with PyTorch.
set -euo pipefail
repository=$(dirname "$(readlink -f "$0")")/..
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

tar --extract --file "$repository/target/inferrum-gpu-kit.tar.gz" --directory "$scratch"
kit=$scratch/inferrum-gpu-kit
# The emulator has compiled many of the same kernels for other tests.
mkdir -p "$repository/target/cuda-emulator/kernels"
ln -s "$repository/target/cuda-emulator/kernels" "$kit/emulator/kernels"

python3 -m venv --without-pip "$scratch/python"
export BARE_PYTHON=$scratch/python/bin/python3
export PYTHON=${PYTHON:-$BARE_PYTHON}
NVIDIA_WHEELS=$(for wheel in nvrtc-13 nvrtc cublas nccl; do
  "$repository/scripts/wheel.sh" "$wheel" || exit
done)
export NVIDIA_WHEELS

cd "$scratch"
PYTHONPATH=$kit "$PYTHON" -B -m unittest discover --start-directory "$repository/gpu-kit/tests" "$@"
