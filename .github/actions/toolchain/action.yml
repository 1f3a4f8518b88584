name: Toolchain
description: Gives a hosted runner the prerequisites that the README lists

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - uses: mamba-org/setup-micromamba@v2
      with:
        init-shell: none
    - name: Install the Rust version that Cargo.toml names
      shell: bash
      run: |
        version=$(sed -n 's/^rust-version = "\(.*\)"/\1/p' Cargo.toml)
        rustup toolchain install "$version" --profile minimal --component clippy,rustfmt
        rustup default "$version"
    - name: Allow the user namespaces that Ubuntu 24.04 restricts
      shell: bash
      run: sudo sysctl --ignore kernel.apparmor_restrict_unprivileged_userns=0
