# Compiles the CUDA code when the series changes. These runners have no GPU, so none of it is run.
name: kernels

on:
  push:
    branches: ["**"] # a tag is packaged
    paths: &paths [fork.yaml, patches/**, builds/*.yaml, .github/workflows/kernels.yml]
  pull_request:
    paths: *paths

permissions:
  contents: read

concurrency:
  group: kernels-${{ github.ref }}
  cancel-in-progress: true

jobs:
  compile:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    strategy:
      fail-fast: false
      matrix:
        arch: [75, 90] # kernels have one path for the oldest GPUs of a release, and another from Hopper on
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/cache@v5
        with:
          path: ~/ccache
          key: ccache-kernels-${{ matrix.arch }}/${{ hashFiles('fork.yaml', 'patches/**', 'builds/*.yaml') }}
          restore-keys: ccache-kernels-${{ matrix.arch }}/

      # In a fork made by `forkctl init`, set the repository variable FORKCTL_SOURCE to a git+https or wheel URL.
      - name: Install forkctl
        env:
          FORKCTL_SOURCE: ${{ vars.FORKCTL_SOURCE }}
        run: |
          if [ -z "$FORKCTL_SOURCE" ] && [ ! -d forkctl ]; then
            echo "::error::Set the repository variable FORKCTL_SOURCE to where pip can install forkctl from."
            exit 1
          fi
          sudo apt-get update -qq && sudo apt-get install -qq -y ccache
          python -m pip install "${FORKCTL_SOURCE:-.}"
          printf '%s\n' "CCACHE_DIR=$HOME/ccache" CCACHE_MAXSIZE=1G >> "$GITHUB_ENV"

      - name: Compile
        env:
          ARCH: ${{ matrix.arch }}
        run: forkctl build cuda --cuda-arch "$ARCH" --for synth:small synth:8b
