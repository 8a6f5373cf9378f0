# Tests every push. On a tag that starts with v: builds, packages, verifies, signs and publishes.
name: release

on:
  push:
  pull_request:
  schedule:
    - cron: "43 3 * * 1,4" # GitHub drops a cache after seven days without use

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
    runs-on: ubuntu-24.04
    timeout-minutes: 90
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
          key: ccache-test-${{ github.sha }}
          restore-keys: ccache-test-
      - &install
        name: Install forkctl
        run: |
          if [ -z "$FORKCTL_SOURCE" ] && [ ! -d forkctl ]; then
            echo "::error::Set the repository variable FORKCTL_SOURCE to where pip can install forkctl from."
            exit 1
          fi
          sudo apt-get update -qq && sudo apt-get install -qq -y ccache libssl-dev skopeo umoci
          python -m pip install "${FORKCTL_SOURCE:-.}"
          printf '%s\n' "CCACHE_DIR=$HOME/ccache" CCACHE_MAXSIZE=3G >> "$GITHUB_ENV"
      - name: Check that the series applies, builds and generates
        run: |
          forkctl apply
          forkctl export --check
          forkctl run --build cpu --driver server,bench --model synth:tiny --rounds 1
      - name: Test forkctl itself
        if: hashFiles('forkctl/__init__.py') != ''
        run: make test

  # A tag can restore the default branch's caches, and never another tag's. So the schedule, which runs on that
  # branch, builds the release profiles too and saves the cache, and a tag only restores it.
  package:
    if: startsWith(github.ref, 'refs/tags/v') || github.event_name == 'schedule'
    needs: test
    # Its glibc, 2.39, is the most that the binaries can need.
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    concurrency: package-${{ matrix.profile }}-${{ github.ref }}
    strategy:
      fail-fast: false
      matrix:
        include:
          - profile: release-cpu
            options: ""
          - profile: release
            options: --cuda-runtime
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
          fetch-depth: 0 # the notes compare with the previous tag
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - uses: actions/setup-node@v6
        with:
          node-version: 24
      - id: cache
        uses: actions/cache/restore@v5
        with:
          path: ~/ccache
          key: ccache-${{ matrix.profile }}/${{ hashFiles('fork.yaml', 'patches/**', 'builds/*.yaml') }}/${{ github.run_id }}
          restore-keys: |
            ccache-${{ matrix.profile }}/${{ hashFiles('fork.yaml', 'patches/**', 'builds/*.yaml') }}/
            ccache-${{ matrix.profile }}/
      - *install
      - name: Build and package
        timeout-minutes: 330 # which leaves the time to save what was compiled
        env:
          PROFILE: ${{ matrix.profile }}
          OPTIONS: ${{ matrix.options }}
        run: |
          read -ra options <<< "$OPTIONS"
          if [ "$GITHUB_REF_TYPE" = tag ]; then options+=(--version "$GITHUB_REF_NAME"); fi
          forkctl package "$PROFILE" -o dist --image --wheel "${options[@]}"
      - if: ${{ !cancelled() && github.ref_type == 'branch' }}
        uses: actions/cache/save@v5
        with:
          path: ~/ccache
          key: ${{ steps.cache.outputs.cache-primary-key }}
      # These runners have no GPU, so the CUDA archive is run on the CPU, and the log says so.
      - name: Verify
        run: forkctl verify dist/*-x86_64.tar.gz
      - name: Try the tools, HTTPS, the web UI and the image
        if: matrix.profile == 'release-cpu' && hashFiles('scripts/check_release.py') != ''
        run: |
          python -m pip install playwright
          python scripts/check_release.py dist/*-x86_64.tar.gz
      - if: github.ref_type == 'tag'
        uses: actions/upload-artifact@v7
        with:
          name: ${{ matrix.profile }}
          path: dist
          compression-level: 0

  # The key is used here, so that it is never on a machine that has run npm's packages or the compilers.
  publish:
    if: github.ref_type == 'tag'
    needs: package
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v8
        with:
          path: parts
      - name: Gather
        run: |
          mkdir dist
          cat parts/*/SHA256SUMS > dist/SHA256SUMS
          notes=(parts/*/*.notes.md)
          { cat "${notes[0]}"; for file in "${notes[@]:1}"; do echo; sed -n '/^## Download /,$p' "$file"; done; } > notes.md
          rm parts/*/SHA256SUMS
          mv parts/*/* dist
          (cd dist && sha256sum -c SHA256SUMS)
      - name: Sign
        env:
          RELEASE_KEY: ${{ secrets.RELEASE_KEY }}
        run: |
          if [ -z "$RELEASE_KEY" ]; then
            echo "::warning::This release is not signed. Put a private OpenSSH key in the secret RELEASE_KEY."
            exit
          fi
          (umask 077 && tr -d '\r' <<< "$RELEASE_KEY" > "$RUNNER_TEMP/key")
          ssh-keygen -Y sign -n file -f "$RUNNER_TEMP/key" dist/*
          rm "$RUNNER_TEMP/key"
      - name: Publish
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" dist/* --repo "$GITHUB_REPOSITORY" --verify-tag --notes-file notes.md
