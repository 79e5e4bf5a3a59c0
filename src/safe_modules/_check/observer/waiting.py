"""A thread that says which collectives its rank is waiting in. torch's Flight Recorder also sees those of C++ code."""

from __future__ import annotations

import atexit
import linecache
import math
import os
import pickle
import sys
import threading
from collections.abc import Callable
from types import FrameType

from safe_modules._check import records as r
from safe_modules._runtime import events

_INTERVAL_SECONDS = 0.5
_DUMPS = ("_dump_fr_trace", "_dump_nccl_trace")


def watch(write: Callable[[object], None]) -> None:
    stopping = threading.Event()
    thread = threading.Thread(target=_watch, args=(write, stopping), name="safe-modules check", daemon=True)
    thread.start()
    # A thread that is inside torch when Python shuts down aborts the process.
    atexit.register(thread.join, 1)
    atexit.register(stopping.set)


def _watch(write: Callable[[object], None], stopping: threading.Event) -> None:
    previous = told = nothing = r.Waiting(())
    try:
        while not stopping.wait(_INTERVAL_SECONDS):
            current = _look()
            if (lasting := current if current == previous else nothing) != told:
                write(told := lasting)
            previous = current
    except Exception as error:
        write(r.Trouble("collectives", f"torch's Flight Recorder cannot be read: {error}"))


def _look() -> r.Waiting:
    frame = sys._current_frames().get(threading.main_thread().ident or 0)
    if frame is None or not sys.modules["torch.distributed"].is_initialized():
        return r.Waiting(())
    bindings = sys.modules["torch"]._C._distributed_c10d
    dumps = [getattr(bindings, name) for name in _DUMPS if hasattr(bindings, name)]
    if not dumps:
        raise RuntimeError("this release has none for gloo")
    entries = (entry for dump in dumps for entry in pickle.loads(dump(True, False, False)).get("entries", ()))
    oldest: dict[str, r.Collective] = {}
    for entry in entries:
        if not entry["retired"] and entry["state"] != "completed":
            group, name = entry["process_group"][0], entry["profiling_name"].partition(":")[2]
            size = sum(map(math.prod, entry["input_sizes"])) if name in ("all_reduce", "broadcast") else 0
            number = -1 if entry["is_p2p"] else entry["collective_seq_id"]
            oldest.setdefault(group, r.Collective(group, number, name, size))
    if not oldest and _is_in_torch(frame, "distributed") and frame.f_code.co_name in ("send", "recv"):
        oldest[""] = r.Collective("", -1, frame.f_code.co_name)  # gloo does not record these.
    if not oldest:
        return r.Waiting(())
    is_blocked = (
        _is_in_torch(frame, "distributed") or _is_in_torch(frame, "autograd") or _is_in_torch(frame, "nn/parallel")
    )
    is_blocked |= ".wait(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return r.Waiting(tuple(oldest.values()), events.users_line(frame), is_blocked)


def _is_in_torch(frame: FrameType, package: str) -> bool:
    return frame.f_code.co_filename.startswith(os.path.join(sys.modules["torch"].__path__[0], package))
