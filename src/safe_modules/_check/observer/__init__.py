"""Runs inside each process of the job, and writes down what it does. It adds no collective and changes no number.

The hooks go in as each library is imported, so a launcher or a helper script pays for little but this module.
"""

from __future__ import annotations

import os
from pathlib import Path

from safe_modules._check.observer import hooks
from safe_modules._check.observer.channel import Channel
from safe_modules._check.records import FOLDER_VARIABLE

_has_started = False


def start() -> None:
    global _has_started
    if not _has_started:  # Both the `.pth` file and `sitecustomize` may call.
        _has_started = True
        hooks.install(Channel(Path(os.environ[FOLDER_VARIABLE])))
