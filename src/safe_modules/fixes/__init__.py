"""Internal. The catalogue: one file per fault, with its record and its wrappers.

`patch_all()` imports every one of them, so they import torch and our own logic only inside their wrappers.
"""

import importlib
import os

from safe_modules.engine.fix import Fix

# The releases in `constraints/`. Any other is labelled "untested", and patched all the same.
TESTED_RELEASES = {
    "accelerate": ("1.7.0", "1.16.0"),
    "deepspeed": ("0.17.2", "0.20.3"),
    "peft": ("0.16.0", "0.22.0"),
    "torch": ("2.13.0",),
    "transformers": ("4.55.2", "5.27.1"),
}


def _faults(library: str) -> list[str]:
    names = sorted(os.listdir(os.path.join(os.path.dirname(__file__), library)))  # pkgutil is slow to import.
    return [name.removesuffix(".py") for name in names if name.endswith(".py") and name[0].isalpha()]


# Where two fixes wrap one target, the later one is outermost.
CATALOGUE: tuple[Fix, ...] = tuple(
    importlib.import_module(f"{__name__}.{library}.{fault}").FIX
    for library in TESTED_RELEASES
    for fault in _faults(library)
)
