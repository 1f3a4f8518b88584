# Where the cluster lives, and helpers for the scripts that manage it. Sourced, not run.
# shellcheck shell=bash disable=SC2034

CLUSTER_SCRIPTS=$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")
export CLUSTER_DIR=${CLUSTER_DIR:-/var/cache/inferrum-cluster}
TOOLS=$CLUSTER_DIR/tools # kept between clusters
# Removed by down.sh. Clusters with different names run side by side.
STATE=$CLUSTER_DIR/state${CLUSTER_NAME:+-$CLUSTER_NAME}

# The node's root is this unprivileged host user, so the kernel refuses it host-wide changes.
NODE_ROOT_UID=1000000
# Where the node sees those two, as tools and state. The files in config/ name this path.
NODE_DIR=/run/cluster
NODE_PATH=$NODE_DIR/tools/conda/bin:$NODE_DIR/tools/bin:$NODE_DIR/tools/debian/usr/bin:/usr/sbin:/usr/bin:/sbin:/bin

die() {
  echo "$*" >&2
  exit 1
}

PROGRESS_SECONDS=5

# wait_for SECONDS WHAT COMMAND...: repeats a command until it succeeds. A long wait reports itself,
# with the last line that the command printed.
wait_for() {
  local seconds=$1 what=$2 started=$SECONDS reported=$SECONDS pause=0.25 output last_line
  shift 2
  until output=$("$@" 2>&1); do
    ((SECONDS - started < seconds)) || die "gave up after $seconds s waiting for $what: $output"
    if ((SECONDS - reported >= PROGRESS_SECONDS)); then
      last_line=${output##*$'\n'}
      echo "    waiting for $what ($((SECONDS - started)) s)${last_line:+: ${last_line:0:160}}" >&2
      reported=$SECONDS
      pause=1
    fi
    sleep "$pause"
  done
}

# with_progress WHAT COMMAND...: runs a command that may be silent for long, and reports it meanwhile.
with_progress() {
  local what=$1 caller=$BASHPID started=$SECONDS reporter status=0
  shift
  while sleep "$PROGRESS_SECONDS" &>/dev/null && kill -0 "$caller" 2>/dev/null; do
    echo "    still $what ($((SECONDS - started)) s)"
  done >&2 &
  reporter=$!
  "$@" || status=$?
  { kill -KILL "$reporter" && wait "$reporter"; } 2>/dev/null || true
  return "$status"
}

# Process ids are reused; an id and a start time name one process.
start_time() {
  cut -d' ' -f22 "/proc/$1/stat" 2>/dev/null
}

# Prints the host's id of the node's first process. Fails when the cluster is down.
node_pid() {
  local pid started
  [[ -f $STATE/pid ]] && read -r pid started <"$STATE/pid" &&
    [[ $(start_time "$pid") == "$started" ]] && echo "$pid"
}

is_up() {
  node_pid >/dev/null
}
