#!/usr/bin/env bash
# Runs the tests that need no special node on the cluster that KUBE_CONTEXT names.
#
#   test.sh [FILTER...]
set -euo pipefail
# shellcheck source=e2e/named/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=e2e/harness.sh
source e2e/harness.sh

require_context_and_image
require_commands promtool lua5.1
build_harness
mapfile -t tests < <(list_tests "$@" | grep '^portable::')
((${#tests[@]} > 0)) || die "no portable test matches: $*"

enter_cluster test
# The operator serves only namespaces that exist when it is installed, so each test's is made now.
mapfile -t namespaces < <(seq --format "$run-%g" "${#tests[@]}")
restricted_namespaces "$run" "${namespaces[@]}" | create_labelled
create_missing_crds ServiceMonitor PrometheusRule Prometheus
install_operator "$(IFS=, && echo "${namespaces[*]}")"

step "Running ${#tests[@]} portable tests"
TEST_RELEASE=$run TMPDIR=$work "$TEST_HARNESS" --test-threads "$TEST_THREADS" --exact "${tests[@]}"
