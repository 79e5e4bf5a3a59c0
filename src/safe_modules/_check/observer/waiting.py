"""A thread that tells the supervisor which collectives its rank is waiting in."""

from __future__ import annotations

import atexit
import sys
import threading
from collections.abc import Callable
from typing import Any

from safe_modules._check import records as r

_INTERVAL_SECONDS = 0.5


def watch(write: Callable[[object], None]) -> None:
    from safe_modules._probes.waits import WaitProbe

    stopping, probe = threading.Event(), WaitProbe()
    thread = threading.Thread(target=_watch, args=(probe, write, stopping), name="safe-modules check", daemon=True)
    thread.start()
    # A thread that is inside torch when Python shuts down aborts the process.
    atexit.register(thread.join, 1)
    atexit.register(stopping.set)


def _watch(probe: Any, write: Callable[[object], None], stopping: threading.Event) -> None:
    told = r.Waiting()
    try:
        while not stopping.wait(_INTERVAL_SECONDS):
            if not sys.modules["torch.distributed"].is_initialized():
                continue
            probe.look(threading.main_thread())
            current = r.Waiting(probe.wait, probe.stack.users_line) if probe.wait.collectives else r.Waiting()
            if current != told:
                write(told := current)
    except Exception as error:
        write(r.Trouble("collectives", f"torch's Flight Recorder cannot be read: {error}"))
