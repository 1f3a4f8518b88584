#!/usr/bin/env bash
# What `make demo` shows on a host that cannot run the cluster: the same model, served directly.
set -euo pipefail
# shellcheck source=e2e/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/demo-common.sh
source e2e/demo-common.sh

require_binaries
step "Serving $MODEL"
folder=$(fetch_model)
log=$(mktemp)
"$RUNTIME" serve "$folder" --served-model-name chat --port 0 2>"$log" &
trap 'kill $! && wait $!; rm "$log"' EXIT
wait_for 120 "the model to load" sh -c "cat '$log'; grep -q 'ready to serve' '$log'"
url=$(grep -o 'http://.*' "$log")

step "$QUESTION"
ask "$url"

step "That request, in /metrics"
fetch "$url/metrics" | grep -E "^vllm:($DEMO_FAMILIES)\{" | grep -v ' 0$'
