"""The cost of `import safe_modules; patch_all()` beside that of `import torch`. Target: at most 0.03."""

import compileall
import statistics
import subprocess
import sys

import safe_modules

PATCH = "import safe_modules; safe_modules.patch_all()"
LIBRARIES = "import accelerate, deepspeed, transformers.trainer"


def seconds(statement, setup=""):
    program = f"{setup}\nimport time; start = time.perf_counter(); {statement}; print(time.perf_counter() - start)"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    return float(done.stdout.split()[-1])


if __name__ == "__main__":
    compileall.compile_dir(safe_modules.__path__[0], quiet=1)  # As pip does, and has done for torch.
    rounds = [(seconds("import torch"), seconds(PATCH), seconds(PATCH, setup=LIBRARIES)) for _ in range(7)]
    torch, first, last = map(statistics.median, zip(*rounds, strict=True))
    print(f"import torch: {torch * 1e3:.0f} ms")
    print(f"patch_all() before the libraries: {first * 1e3:.1f} ms, ratio {first / torch:.3f}")
    print(f"patch_all() after the libraries: {last * 1e3:.1f} ms, ratio {last / torch:.3f}")
