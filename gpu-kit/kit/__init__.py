"""The GPU kit. docs/gpu-kit.md is its manual, and `tables` holds what it runs."""
