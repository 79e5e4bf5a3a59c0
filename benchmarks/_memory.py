"""A process's resident memory, on Linux."""

import ctypes
import re
from pathlib import Path


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def count_only_what_is_held():
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: malloc then caches no large block.


def reset_peak():
    Path("/proc/self/clear_refs").write_text("5")
