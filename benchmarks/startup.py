"""The cost of `import safe_modules; patch_all()` beside that of `import torch`. Target: at most 0.03."""

import compileall
import statistics
import subprocess
import sys

from _table import report

import safe_modules

PATCH = "import safe_modules; safe_modules.patch_all()"
# Those imports bring a full collection due, which takes 0.2 s and would fall on whatever code runs next.
LIBRARIES = "import accelerate, deepspeed, gc, transformers.trainer; gc.collect()"


def seconds(statement, setup=""):
    program = f"{setup}\nimport time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    compileall.compile_dir(safe_modules.__path__[0], quiet=1)  # As pip does, and has done for torch.
    rounds = [(seconds("import torch"), seconds(PATCH), seconds(PATCH, setup=LIBRARIES)) for _ in range(7)]
    torch, first, last = map(statistics.median, zip(*rounds, strict=True))
    report("`patch_all()` before the libraries, over `import torch`", first / torch, 0.03)
    report("`patch_all()` after importing them, over `import torch`", last / torch, 0.03)
