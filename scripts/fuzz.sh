#!/usr/bin/env bash
# Fuzzes the runtime's parsers with libFuzzer, one after another.
#
#   scripts/fuzz.sh SECONDS_EACH [TARGET...]
#
# It builds in the profile of BINARIES. What it learns, and any input that fails, is kept in
# target/fuzz.
set -euo pipefail
cd "$(dirname "$0")/.."

seconds=${1:?usage: fuzz.sh SECONDS_EACH [TARGET...]}
shift
(($#)) || set -- body reply schema transfer
binaries=${BINARIES:-${CARGO_TARGET_DIR:-target}/release}
profile=$(basename "$binaries")

RUSTC_WORKSPACE_WRAPPER=$PWD/runtime/fuzz/instrument.sh cargo build --locked --workspace \
  --profile "${profile/debug/dev}" --example fuzz --features inferrum-fuzz/libfuzzer

for target in "$@"; do
  work=$(dirname "$binaries")/fuzz/$target
  mkdir -p "$work/corpus"
  if ! FUZZ_TARGET=$target "$binaries/examples/fuzz" -seed="${FUZZ_SEED:-1}" -max_len=4096 \
    -max_total_time="$seconds" -timeout=60 -artifact_prefix="$work/" \
    "$work/corpus" "runtime/fuzz/corpus/$target" >"$work/log" 2>&1; then
    tail -n 40 "$work/log" >&2
    exit 1
  fi
  echo "$target: $(grep DONE "$work/log")"
done
