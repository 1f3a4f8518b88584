#!/usr/bin/env bash
# Prints the folder of one of NVIDIA's pinned wheels, unpacking it from PyPI on first use.
#
#   scripts/wheel.sh cublas|nccl|nvrtc|nvrtc-13|runtime|nvcc|cccl|cutlass|nvdisasm
set -euo pipefail

case ${1:-} in
  # What the CUDA image holds.
  cublas) package=nvidia-cublas-cu12==12.9.1.4 ;;
  nccl) package=nvidia-nccl-cu12==2.27.5 ;;
  nvrtc) package=nvidia-cuda-nvrtc-cu12==12.9.86 ;;
  # For the tests: the other major version, and headers.
  nvrtc-13) package=nvidia-cuda-nvrtc==13.0.88 ;;
  runtime) package=nvidia-cuda-runtime-cu12==12.9.79 ;;
  nvcc) package=nvidia-cuda-nvcc-cu12==12.9.86 ;;
  cccl) package=nvidia-cuda-cccl-cu12==12.9.27 ;;
  cutlass) package=nvidia-cutlass==4.2.0.0 ;;
  # For the benchmark that reads machine code.
  nvdisasm) package=nvidia-cuda-nvdisasm==13.5.37 ;;
  *)
    echo "usage: $0 cublas|nccl|nvrtc|nvrtc-13|runtime|nvcc|cccl|cutlass|nvdisasm" >&2
    exit 2
    ;;
esac

wheels=${XDG_CACHE_HOME:-$HOME/.cache}/inferrum/wheels
folder=$wheels/${package/==/-}
mkdir -p "$wheels"
exec 9>"$folder.lock"
flock 9

# It is renamed last, so an interrupted download is started again.
if [[ ! -d $folder ]]; then
  echo "Unpacking $package into $folder" >&2
  rm -rf "$folder.part"
  python3 -m pip install --quiet --disable-pip-version-check --root-user-action ignore \
    --no-cache-dir --no-compile --no-deps --only-binary :all: --target "$folder.part" "$package" >&2
  mv "$folder.part" "$folder"
fi
echo "$folder"
