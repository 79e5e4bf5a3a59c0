name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:
  schedule:
    - cron: "17 4 * * 1"

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        # Each week, whatever is newest.
        stack: ${{ fromJSON(github.event_name == 'schedule' && '["latest"]' || '["oldest", "current", "newest"]') }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: mamba-org/setup-micromamba@v2
        if: matrix.stack != 'current'
        with:
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
          init-shell: none
      - run: echo "$RUNNER_TEMP/bin" >> "$GITHUB_PATH"
      - run: sudo apt-get update && sudo apt-get install --yes libaio-dev
      # Ubuntu restricts the namespaces in which `safe-modules check` isolates a job's writes.
      - run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0
      - run: make lint
        if: matrix.stack == 'current'
      - run: make test-cpu STACK=${{ matrix.stack }}
      - run: make test-diffs test-simulated
        if: matrix.stack == 'current'

  # To turn it on, set the repository variable CUDA_RUNNER to the label of a runner with a GPU and libaio-dev.
  cuda:
    if: vars.CUDA_RUNNER != '' && github.event_name != 'pull_request'
    runs-on: ${{ vars.CUDA_RUNNER }}
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
      - run: make install
      - run: make test-gpu PYTHON=.venv/bin/python ARGS="--minutes 150"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: gpu-results
          path: build/gpu-results.json
