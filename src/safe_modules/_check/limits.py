"""What a check cannot cover, and can tell before it starts anything."""

from __future__ import annotations

import contextlib
import os
import re
import resource
import shlex
from collections.abc import Sequence
from pathlib import Path

_REMOTE_PROGRAMS = {"srun", "sbatch", "salloc", "qsub", "bsub", "ssh", "pdsh", "docker", "podman", "kubectl"}
_MANY_MACHINES = re.compile(r"--(nnodes|num[-_]nodes|num[-_]machines)[= ](?!1(:1)?( |$))\S+|--hostfile\b")


def why_out_of_reach(command: Sequence[str]) -> str:
    """Processes that start elsewhere would be neither observed nor kept from the user's files."""
    if (program := os.path.basename(command[0])) in _REMOTE_PROGRAMS:
        return (
            f"{program} starts the job out of reach. Put the check inside it: {program} ... safe-modules check -- ..."
        )
    if found := _MANY_MACHINES.search(shlex.join(command)):
        return f"a check is for one machine, and the command has {found[0]}"
    return ""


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
