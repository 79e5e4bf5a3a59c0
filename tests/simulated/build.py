"""Compiles the device, once for each state of its sources and each release of torch."""

import ctypes
import fcntl
import hashlib
import os
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
CACHE = Path(__file__).parents[2] / "build" / "simulated"
TORCH = Path(torch.__file__).parent


def load_libraries():
    """Returns them by name."""
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / "lock", "w") as lock, ThreadPoolExecutor() as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)  # Another test run may be building too.
        libraries = list(pool.map(_build, SOURCES))
    return {source.stem: ctypes.CDLL(str(library)) for source, library in zip(SOURCES, libraries, strict=True)}


def _build(source):
    digest = hashlib.sha256(source.read_bytes() + torch.__version__.encode()).hexdigest()
    library = CACHE / f"{source.stem}-{digest[:16]}.so"
    if not library.exists():
        unfinished = library.with_suffix(".part")
        command = [os.environ.get("CXX", "c++"), "-std=c++20", "-O1", "-shared", "-fPIC", source, "-o", unfinished]
        subprocess.run([*command, f"-I{TORCH}/include", f"-L{TORCH}/lib", "-lc10", "-ltorch_cpu"], check=True)
        unfinished.rename(library)
    return library


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for source in SOURCES:
        _build(source)
