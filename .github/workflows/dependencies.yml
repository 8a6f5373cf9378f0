# Tests forkctl with the least version of each dependency that pyproject.toml allows, on the oldest Python.
name: dependencies

on:
  push:
    paths: &paths [pyproject.toml, forkctl/**, scripts/least_versions.py, .github/workflows/dependencies.yml]
  pull_request:
    paths: *paths

permissions:
  contents: read

jobs:
  least:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
      - uses: actions/cache@v5
        with:
          path: ~/ccache
          key: ccache-least-${{ github.sha }}
          restore-keys: ccache-least-
      - name: Install the least versions
        run: |
          sudo apt-get update -qq && sudo apt-get install -qq -y ccache libssl-dev skopeo umoci
          printf '%s\n' "CCACHE_DIR=$HOME/ccache" CCACHE_MAXSIZE=3G >> "$GITHUB_ENV"
          python scripts/least_versions.py > "$RUNNER_TEMP/least.txt"
          python -m pip install --constraint "$RUNNER_TEMP/least.txt" --editable '.[dev,convert,python,slurm]'
      - name: Test
        run: |
          forkctl build cpu cpu:stock
          python -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
