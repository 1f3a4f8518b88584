#!/usr/bin/env bash
# Runs a command as it would run for a newcomer: not as root, with empty caches and only loopback.
#
#   scripts/bare.sh cargo test
set -euo pipefail

# In a user namespace, root has no special right to another user's files.
if ! unshare --map-root-user test -x "$PWD"; then
  echo "This needs user namespaces. Under sudo, others must also be able to enter $PWD" >&2
  echo "and every folder above it: see chmod o+x." >&2
  exit 1
fi

export CARGO_HOME=${CARGO_HOME:-$HOME/.cargo} RUSTUP_HOME=${RUSTUP_HOME:-$HOME/.rustup}
HOME=$(mktemp -d)
trap 'rm -rf "$HOME"' EXIT
unset XDG_CACHE_HOME "${!HF_@}"

# Only the first namespace's root may bring up loopback. The second makes it an ordinary user.
unshare --map-root-user --net sh -ec '
  ip link set lo up
  exec unshare --map-user=1000 --map-group=1000 "$@"' sh "$@"
