#!/usr/bin/env bash
# Cargo's wrapper of rustc for the workspace's crates. It gives those that parse libFuzzer's
# counters, and leaves the dependencies as they were built for the tests.
set -euo pipefail

case ${CARGO_CRATE_NAME:-} in
inferrum | inferrum_text | inferrum_fuzz)
  exec "$@" -Cdebug-assertions -Coverflow-checks -Cpasses=sancov-module \
    -Cllvm-args=-sanitizer-coverage-{level=4,inline-8bit-counters,pc-table,trace-compares}
  ;;
*) exec "$@" ;;
esac
