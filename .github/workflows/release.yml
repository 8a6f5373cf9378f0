# Tests every push. On a tag that starts with v: builds, packages, verifies and publishes.
name: release

on:
  push:
  pull_request:

permissions:
  contents: read

defaults:
  run:
    shell: bash

env:
  # In a fork made by `forkctl init`, set this repository variable to a git+https or wheel URL of forkctl.
  FORKCTL_SOURCE: ${{ vars.FORKCTL_SOURCE }}

jobs:
  test:
    runs-on: ubuntu-22.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/ccache
          key: ccache-test-${{ github.sha }}
          restore-keys: ccache-test-
      - &install
        name: Install forkctl
        run: |
          if [ -z "$FORKCTL_SOURCE" ] && [ ! -d forkctl ]; then
            echo "::error::Set the repository variable FORKCTL_SOURCE to where pip can install forkctl from."
            exit 1
          fi
          sudo apt-get update -qq && sudo apt-get install -qq -y ccache
          python -m pip install "${FORKCTL_SOURCE:-.}"
          echo "CCACHE_DIR=$HOME/ccache" >> "$GITHUB_ENV"
      - name: Check that the series applies, builds and generates
        run: |
          forkctl apply
          forkctl export --check
          forkctl run --build cpu --driver server,bench --model synth:tiny --rounds 1
      - name: Test forkctl itself
        if: hashFiles('forkctl/__init__.py') != ''
        run: make test

  package:
    if: startsWith(github.ref, 'refs/tags/v')
    needs: test
    # The oldest supported image: its glibc is the least that the binaries will need.
    runs-on: ubuntu-22.04
    timeout-minutes: 360
    strategy:
      matrix:
        include:
          - profile: release-cpu
            options: ""
          - profile: release
            options: --cuda-runtime
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - uses: actions/cache@v4
        with:
          path: ~/ccache
          key: ccache-${{ matrix.profile }}-${{ github.sha }}
          restore-keys: ccache-${{ matrix.profile }}-
      - *install
      - name: Build and package
        run: forkctl package ${{ matrix.profile }} -o dist ${{ matrix.options }}
      # These runners have no GPU, so the CUDA archive is run on the CPU, and the log says so.
      - name: Verify
        run: forkctl verify dist/*-x86_64.tar.gz
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.profile }}
          path: dist
          compression-level: 0

  publish:
    needs: package
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: parts
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          mkdir dist
          mv parts/*/*.tar.gz dist
          cat parts/*/SHA256SUMS > dist/SHA256SUMS
          (cd dist && sha256sum -c SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --generate-notes
