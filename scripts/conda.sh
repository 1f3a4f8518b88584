#!/usr/bin/env bash
# Prints the folder with the programs of some conda-forge packages, installing them on first use.
# Needs no root.
#
#   scripts/conda.sh NAME=VERSION...
set -euo pipefail

if (($# == 0)); then
  echo "usage: $0 NAME=VERSION..." >&2
  exit 2
fi

cache=${XDG_CACHE_HOME:-$HOME/.cache}/inferrum
prefix=$cache/tools/$(tr ' =' '_-' <<<"$*")

# Tests that run side by side may all be the first.
if [[ ! -e $prefix/.installed ]]; then
  mkdir -p "$cache/tools"
  exec 9>"$cache/tools/.lock"
  flock 9
fi

# The marker is written last, so an interrupted install is started again.
if [[ ! -e $prefix/.installed ]]; then
  if ! command -v micromamba >/dev/null; then
    echo "$* is installed with micromamba, which is not on PATH: see https://mamba.readthedocs.io" >&2
    exit 1
  fi
  echo "Installing $* into $prefix" >&2
  rm -rf "$prefix"
  micromamba create --quiet --yes --root-prefix "$cache/mamba" --prefix "$prefix" \
    --override-channels --channel conda-forge "$@" >&2
  touch "$prefix/.installed"
fi
echo "$prefix/bin"
