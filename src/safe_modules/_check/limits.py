"""How much memory a check may use."""

from __future__ import annotations

import contextlib
import re
import resource
from pathlib import Path


def free_memory() -> int:
    """In bytes: the least of what the machine has, and what a container or `ulimit` allows."""
    available = re.findall(r"MemAvailable: +(\d+) kB", Path("/proc/meminfo").read_text())
    limits = [1024 * int(available[0]), resource.getrlimit(resource.RLIMIT_AS)[0]]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, path = line.split(":", 2)
        root, name = (
            ("/sys/fs/cgroup/memory", "memory.limit_in_bytes") if controllers else ("/sys/fs/cgroup", "memory.max")
        )
        for group in (Path(path), *Path(path).parents) if controllers in ("", "memory") else ():
            with contextlib.suppress(OSError, ValueError):  # There is no limit.
                limits.append(int(Path(f"{root}{group}", name).read_text()))
    return min(limit for limit in limits if limit > 0)
