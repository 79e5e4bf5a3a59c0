#!/usr/bin/env bash
# Builds DeepSpeed's async_io op for the NVMe tests, with the Python given. It takes about five minutes, once.
set -euo pipefail

if ! echo '#include <libaio.h>' | cc -E - >/dev/null 2>&1; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The NVMe tests need libaio's headers and a C++ compiler: sudo apt-get install libaio-dev g++" >&2
        exit 1
    fi
    apt-get update --quiet
    apt-get install --quiet --yes libaio-dev g++
fi
DS_ACCELERATOR=cpu PYTHONPATH=tests "$1" -c 'import conftest, scenarios; scenarios.nvme_is_possible("cpu")'
