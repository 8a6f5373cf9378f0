# Fails on the day that upstream's master stops fitting the series, and names the commit that did it.
name: upstream

on:
  schedule:
    - cron: "17 5 * * *"
  workflow_dispatch:
    inputs:
      ref:
        description: Upstream commit, tag or branch, or pypi:VERSION
        default: master

permissions:
  contents: read

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    defaults:
      run:
        shell: bash
    env:
      REF: ${{ inputs.ref || 'master' }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"

      # In a fork made by `forkctl init`, set the repository variable FORKCTL_SOURCE to a git+https or wheel URL.
      - name: Install forkctl
        env:
          FORKCTL_SOURCE: ${{ vars.FORKCTL_SOURCE }}
        run: |
          if [ -z "$FORKCTL_SOURCE" ] && [ ! -d forkctl ]; then
            echo "::error::Set the repository variable FORKCTL_SOURCE to where pip can install forkctl from."
            exit 1
          fi
          python -m pip install "${FORKCTL_SOURCE:-.}"

      - name: Check that the patches apply
        id: fit
        run: forkctl check -- "$REF" | tee -a "$RUNNER_TEMP/report.txt"

      - name: Point out the patches that upstream has taken
        if: ${{ !cancelled() && steps.fit.outcome != 'skipped' }}
        run: |
          sed -En 's/^(.*[^ ]) +upstream$/::notice::Upstream has \1 now. A rebase will drop it./p' "$RUNNER_TEMP/report.txt"

      - name: Find the upstream commit that broke them
        if: failure() && steps.fit.outcome == 'failure'
        run: forkctl bisect -- pin "$REF" | tee -a "$RUNNER_TEMP/report.txt"

      - name: Check that they compile
        run: forkctl check --build=cpu -- "$REF" | tee "$RUNNER_TEMP/report.txt"

      - name: Summarise
        if: ${{ !cancelled() }}
        run: |
          touch "$RUNNER_TEMP/report.txt"
          sed 's/^/    /' "$RUNNER_TEMP/report.txt" >> "$GITHUB_STEP_SUMMARY"
