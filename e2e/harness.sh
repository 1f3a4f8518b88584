# The program that runs the cluster tests. Sourced, not run.
# shellcheck shell=bash disable=SC2034

# The tests mostly wait, so more of them run at once than there are cores.
TEST_THREADS=4

# Exports TEST_HARNESS. With --workspace, it shares its dependencies with `cargo test`.
build_harness() {
  [[ -z ${TEST_HARNESS:-} ]] || return 0
  TEST_HARNESS=$(with_progress "building the tests" cargo test --locked --workspace \
    --features inferrum-e2e/cluster --test cluster --no-run --message-format json-render-diagnostics |
    sed -n 's|.*"executable":"\([^"]*/deps/cluster-[^"]*\)".*|\1|p')
  export TEST_HARNESS
}

# list_tests [FILTER...]
list_tests() {
  "$TEST_HARNESS" --list "$@" | sed -n 's/: test$//p'
}
