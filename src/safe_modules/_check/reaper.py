"""The parent of one run of the command. It sets up the isolation, and lets nothing that the command starts outlive it.

It ends the run when its standard input closes, which also happens if the supervisor is killed.
"""

from __future__ import annotations

import contextlib
import os
import pickle
import select
import signal
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safe_modules._check import isolation
from safe_modules._check.records import REAPER_VARIABLE

_PR_SET_CHILD_SUBREAPER = 36
CANNOT_ISOLATE = 125


@dataclass
class Launch:
    command: list[str]
    environment: dict[str, str]
    isolation: dict[str, Any] | None
    """The arguments of `isolation.enter`."""


def execute(launch: Launch) -> None:
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    os.execvpe(launch.command[0], launch.command, launch.environment)


def run(launch: Launch, become: Callable[[Launch], None] = execute) -> int:
    # torchrun gives each rank a process group of its own, so no one signal reaches all. Orphans come to us instead.
    isolation.libc.prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        if launch.isolation is not None:
            isolation.enter(**launch.isolation)
    except OSError as error:
        print(error.strerror or error, flush=True)
        return CANNOT_ISOLATE
    if not launch.command:
        return 0
    launch.environment[REAPER_VARIABLE] = str(os.getpid())
    if not (child := os.fork()):
        try:
            os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
            become(launch)
        except OSError as error:
            print(f"cannot run {launch.command[0]!r}: {error.strerror}", flush=True)
        finally:
            os._exit(127)
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
    try:
        while not select.select([0], [], [], 0.02)[0]:
            ended, status = os.waitpid(-1, os.WNOHANG)
            if ended == child:
                code = os.waitstatus_to_exitcode(status)
                return 128 - code if code < 0 else code
        return 0
    finally:
        _end_descendants()


def _end_descendants() -> None:
    """With SIGKILL, since a job may answer SIGTERM with a save. The children of each one then become ours."""
    with contextlib.suppress(ChildProcessError):
        while True:
            for child in _children():
                os.kill(child, signal.SIGKILL)
            os.wait()


def _children() -> list[int]:
    found = []
    for entry in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):  # It has ended.
            if int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(entry.name))
    return found


def main() -> None:
    sys.exit(run(pickle.loads(Path(sys.argv[1]).read_bytes())))
