# Commands that run side by side, each line of their output under their name. Sourced, not run.
# shellcheck shell=bash

declare -A lanes # the name of each, by its process id

# start_lane NAME COMMAND...
start_lane() {
  local name=$1
  shift
  # With job control, a lane is a process group of its own, which can be stopped as a whole.
  set -m
  (
    set +m
    # Both the shell and sed outlast the signal, to wait for the command's clean-up and to show it.
    trap : TERM
    "$@" 2>&1 | (trap '' TERM && exec sed --unbuffered "s/^/[$name] /")
  ) </dev/null &
  set +m
  lanes[$!]=$name
}

# Waits for all, so that one failure does not hide the results of the others.
await_lanes() {
  local pid failed=()
  for pid in "${!lanes[@]}"; do
    wait "$pid" || failed+=("${lanes[$pid]}")
    unset "lanes[$pid]"
  done
  ((${#failed[@]} == 0)) || die "FAILED after $SECONDS s: ${failed[*]}"
  echo "Passed after $SECONDS s."
}

stop_lanes() {
  local pid
  for pid in "${!lanes[@]}"; do
    kill -- "-$pid" 2>/dev/null || true
  done
  wait
}
