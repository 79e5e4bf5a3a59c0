"""Runs inside each process of the job, and writes down what it does. It adds no collective and changes no number.

The hooks go in as each library is imported, so a launcher or a helper script pays for little but this module.
"""

from __future__ import annotations

import os
from pathlib import Path

from safe_modules._check.observer import hooks
from safe_modules._check.observer.channel import Channel
from safe_modules._check.records import FOLDER_VARIABLE, OUTSIDE, REFUSED

_has_started = False


def start() -> None:
    global _has_started
    if not _has_started:  # Both the `.pth` file and `sitecustomize` may call.
        _has_started = True
        _refuse_to_run_outside(folder := Path(os.environ[FOLDER_VARIABLE]))
        hooks.install(Channel(folder))


def _refuse_to_run_outside(folder: Path) -> None:
    """A launcher has carried the check's environment to another machine, or to a daemon's child on this one."""
    is_outside = (folder / OUTSIDE).exists() and (folder / OUTSIDE).stat().st_size > 0
    if is_outside:
        with (folder / REFUSED).open("a") as names:
            print("Python", file=names)
    if is_outside or not folder.is_dir():
        raise RuntimeError("this process was started out of the check's reach, where it could change your real files")
