# `make test`, as far as a hosted runner allows. It has cgroup v2, so the cluster is kind, and the
# tests that need a special node are left to `make test` on a host with cgroup v1.
# This workflow is checked by actionlint, and has never run.
name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/toolchain
      # In the user namespace of scripts/bare.sh, root has no special right to another user's files.
      - name: Open the home folder to other users
        run: chmod o+rx "$HOME"
      # As root, since the tests of a shared model cache run as several users.
      - name: Lint and test
        run: >-
          sudo --preserve-env env "PATH=$PATH" "HOME=$HOME"
          make lint test-emulator test-unit test-clients test-gpu-kit test-versions

  kind:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    env:
      KUBE_CONTEXT: kind-kind
      IMAGE: localhost/inferrum:dev
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/toolchain
      - name: Install promtool and Lua
        run: sudo apt-get update && sudo apt-get install --yes --no-install-recommends prometheus lua5.1
      - name: Start a cluster that has the image
        run: |
          docker build --tag "$IMAGE" .
          kind create cluster --wait 5m
          kind load docker-image "$IMAGE"
      - run: make demo
      - run: make test-cluster
