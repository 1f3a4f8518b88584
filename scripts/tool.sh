#!/usr/bin/env bash
# Runs a pinned development tool, installing it from conda-forge on first use. Needs no root.
#
#   scripts/tool.sh TOOL [ARG...]
set -euo pipefail

tool=${1:-}
extras=()
case $tool in
  actionlint) package=actionlint=1.7.12 ;;
  helm) package=kubernetes-helm=4.2.0 ;;
  shellcheck) package=shellcheck=0.11.0 ;;
  ruff) package=ruff=0.16.9 ;;
  mypy)
    package=mypy=2.3.0
    # A script subclasses its models, which cannot be checked without it.
    extras=(pydantic=2.12.5)
    ;;
  node | npm) package=nodejs=24.16.0 ;;
  valgrind) package=valgrind=3.27.1 ;;
  weed) package=seaweedfs=4.18 ;;
  clang-format | clang-tidy)
    package=clang-tools=22.1.0
    # It has the compiler's own headers, and pins the library that does the work.
    extras=(clang-22=22.1.0)
    ;;
  *)
    echo "usage: $0 TOOL [ARG...], where TOOL is one that this script pins" >&2
    exit 2
    ;;
esac
shift

programs=$("$(dirname "$(readlink -f "$0")")/conda.sh" "$package" "${extras[@]}")

# npm is a script that looks for node.
[[ $tool != npm ]] || PATH=$programs:$PATH
exec "$programs/$tool" "$@"
