name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

jobs:
  cpu:
    runs-on: ubuntu-latest
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        stack: [current, mid-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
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
      # The tests skip without CUDA, which here would be a pass that checked nothing.
      - run: .venv/bin/python -c "import torch; assert torch.cuda.is_available()"
      - run: .venv/bin/python -m pytest tests/gpu
