#!/bin/bash
# Compares `--quantization int8` and `int4` with the peers' quantized models.
#
#   e2e/bench/quantized.sh speed|accuracy [--model NAME]... [ARG...]
#
# NAME is a Llama or GraniteMoE model on the hub. The other arguments go to quantized_speed.py or
# quantized_accuracy.py. BENCH_DIR is where the peers, their models and their results are kept.
set -euo pipefail
# shellcheck source=e2e/bench/peer-files.sh
source "$(dirname "$(readlink -f "$0")")/peer-files.sh"

measure=${1:-}
if [[ $measure != speed && $measure != accuracy ]]; then
  echo "usage: $0 speed|accuracy [--model NAME]... [ARG...]" >&2
  exit 2
fi
shift
models=() arguments=()
while (($#)); do
  case $1 in
    --model) models+=("${2:?--model needs a name}") && shift ;;
    --model=*) models+=("${1#*=}") ;;
    *) arguments+=("$1") ;;
  esac
  shift
done
((${#models[@]})) || models=(HuggingFaceTB/SmolLM2-360M-Instruct ibm-granite/granite-3.1-1b-a400m-instruct)

"$here/install-llama-server.sh" "$dir"
if [[ $measure == speed ]]; then
  [[ -x $dir/openvino/bin/pip ]] || python3 -m venv "$dir/openvino"
  # Listed in full to leave out openvino-telemetry.
  "$dir/openvino/bin/pip" install -q --no-deps numpy openvino==2026.4.1 openvino{-genai,-tokenizers}==2026.4.1.0
  programs=("$target/release/inferrum" "$dir/llama-server" "$dir/openvino/bin/python")
else
  programs=("$target/release/examples/logits")
fi

status=0
for model in "${models[@]}"; do
  folder=$("$target/release/inferrum" download "$model")
  gguf=$dir/${model##*/}.gguf
  make_gguf "$folder" "$gguf" Q8_0 Q4_0 Q4_K_M
  "$dir/tools/bin/python" "$here/quantized_$measure.py" "${programs[@]}" "$folder" "$gguf" \
    "${arguments[@]}" || status=1
done
exit "$status"
