#!/usr/bin/env bash
# Builds DeepSpeed's async_io op for the NVMe tests, with the Python given. It takes about three minutes, once.
set -euo pipefail

if ! echo '#include <libaio.h>' | cc -E - >/dev/null 2>&1; then
    if [ "$(id -u)" != 0 ] || ! command -v apt-get >/dev/null; then
        echo "The NVMe tests need libaio's headers and a C++ compiler: sudo apt-get install libaio-dev g++" >&2
        exit 1
    fi
    apt-get update --quiet
    apt-get install --quiet --yes libaio-dev g++
fi

# Most of the build is parsing torch's headers for each source, so a stand-in for the compiler precompiles them once.
# The header stays, since ninja would otherwise build the op again.
folder=$("$1" -c 'import sys; print(sys.prefix)')/precompiled
mkdir -p "$folder"
trap 'rm -f "$folder/c++" "$folder/torch.h.gch"' EXIT
[ -f "$folder/torch.h" ] || echo '#include <torch/extension.h>' >"$folder/torch.h"
cat >"$folder/c++" <<'SCRIPT'
#!/usr/bin/env bash
# ninja calls it as: c++ -MMD -MF DEPENDENCIES FLAGS... -c SOURCE -o OBJECT
[[ $1 == -MMD && ${*: -3:1} == */py_lib/* ]] || exec "$REAL_CXX" "$@"
header=$(dirname "$0")/torch.h
flock "$header" bash -c '[ -f "$0.gch" ] || "$REAL_CXX" "$@" -g0 -O0 -x c++-header "$0"' "$header" "${@:4:$#-7}"
exec "$REAL_CXX" -include "$header" "$@" -g0 -O0
SCRIPT
chmod +x "$folder/c++"

REAL_CXX=$(command -v c++) PATH="$folder:$PATH" DS_ACCELERATOR=cpu PYTHONPATH=tests \
    "$1" -c 'import conftest, scenarios; scenarios.nvme_is_possible("cpu")'
