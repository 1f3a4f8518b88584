# Where the peers and their copies of a model are kept, and how those are made. Sourced, not run.
# shellcheck shell=bash

here=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
target=${CARGO_TARGET_DIR:-$here/../../target}
dir=${BENCH_DIR:-$target/bench}

# make_gguf FOLDER NAME.gguf [TYPE...]: the model in f16, and NAME-TYPE.gguf for each quantized type.
make_gguf() {
  local folder=$1 gguf=$2 type quantized
  if [[ ! -e $gguf ]]; then
    "$dir/tools/bin/python" "$here/to_gguf.py" "$folder" "$gguf.part" f16
    mv "$gguf.part" "$gguf"
  fi
  for type in "${@:3}"; do
    quantized=${gguf%.gguf}-$type.gguf
    [[ -e $quantized ]] && continue
    if ! "$dir/llama-quantize" "$gguf" "$quantized.part" "$type" &>"$quantized.log"; then
      tail "$quantized.log" >&2
      return 1
    fi
    mv "$quantized.part" "$quantized"
  done
}
