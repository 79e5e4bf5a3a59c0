#!/usr/bin/env bash
# Usage: environment.sh FOLDER PYTHON TORCH ARGUMENTS...
# Makes an environment with that Python, and installs into it what the arguments ask of `uv pip install`.
# TORCH comes from conda-forge where that has a CPU build, which is a tenth of the size of the usual wheels.
set -euo pipefail
folder=$(realpath -m "$1") python=$2 torch=$3
shift 3

if ! command -v micromamba >/dev/null; then
    echo "This stack needs micromamba, to get Python $python: https://mamba.readthedocs.io" >&2
    exit 1
fi
create() { micromamba create --quiet --yes --prefix "$folder" --override-channels -c conda-forge "python=$python" pip uv "$@"; }

rm -rf "$folder"
if [ -n "$torch" ] && create --dry-run "pytorch-cpu=$torch" >/dev/null 2>&1; then
    create "pytorch-cpu=$torch"
else
    create
fi
"$folder/bin/uv" pip install --quiet --python "$folder" "$@"
