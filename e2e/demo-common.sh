# What the two demos ask, and how they show it. Sourced, not run.
# shellcheck shell=bash disable=SC2034

QUESTION="What is Kubernetes? Answer in two sentences."
CHAT_REQUEST='{"model": "chat", "messages": [{"role": "user", "content": "'$QUESTION'"}],
  "stream": true, "temperature": 0, "max_tokens": 96}'
DEMO_FAMILIES='request_success_total|(prompt|generation)_tokens_total'
DEMO_FAMILIES+='|(time_to_first_token|inter_token_latency|e2e_request_latency)_seconds_(sum|count)'

fetch() {
  curl --silent --show-error --fail --no-buffer --noproxy '*' --max-time 300 "$@"
}

# ask URL: prints the answer as it arrives.
ask() {
  fetch --header 'Content-Type: application/json' --data "$CHAT_REQUEST" "$1/v1/chat/completions" |
    python3 -c '
import json, sys
for line in sys.stdin:
    if line.startswith("data: {"):
        print(json.loads(line[6:])["choices"][0]["delta"].get("content") or "", end="", flush=True)
print()'
}
