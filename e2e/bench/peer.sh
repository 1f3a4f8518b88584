#!/bin/bash
# Sets up llama.cpp and each model for both servers, compares them, and draws the first model's chart.
# BENCH_MODELS names other Llama or GraniteMoE models; BENCH_DIR is where the peer and its copies are
# kept. Arguments go to compare.py.
set -euo pipefail
# shellcheck source=e2e/bench/peer-files.sh
source "$(dirname "$(readlink -f "$0")")/peer-files.sh"
read -ra models <<<"${BENCH_MODELS:-HuggingFaceTB/SmolLM2-135M-Instruct \
ibm-granite/granite-3.1-1b-a400m-instruct HuggingFaceTB/SmolLM2-360M-Instruct}"

"$here/install-llama-server.sh" "$dir"
"$dir/tools/bin/pip" install -q 'matplotlib>=3.9,<4'
status=0
for model in "${models[@]}"; do
  folder=$("$target/release/inferrum" download "$model")
  gguf=$dir/${model##*/}.gguf
  make_gguf "$folder" "$gguf"
  servers=("$target/release/inferrum" "$folder" "$dir/llama-server" "$gguf")
  python3 "$here/compare.py" "${servers[@]}" "$@" || status=1
  if [[ $model == "${models[0]}" ]]; then
    "$dir/tools/bin/python" "$here/curve.py" "${servers[@]}" "$dir/throughput.svg" || status=1
  fi
done
exit "$status"
