"""Notices saves, and holds the rank after the next step so that the supervisor can copy the files."""

from __future__ import annotations

import concurrent.futures
import contextlib
import os
import re
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

from safe_modules._check import records as r
from safe_modules._check.observer.channel import Channel
from safe_modules._runtime import events

_MOST_SNAPSHOTS = 3
_PATIENCE_SECONDS = 60
_THREAD_SECONDS = 3


class Saves:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel
        self.has_optimizer, self.forced, self.is_training = False, "", False
        self._kinds: set[tuple[object, ...]] = set()
        self._wants_snapshot, self._snapshots = False, 0
        self._futures: list[concurrent.futures.Future[Any]] = []
        self._threads: set[threading.Thread] = set()
        self._depth = 0

    @contextlib.contextmanager
    def saving(self, target: Any, is_whole: bool = False) -> Iterator[None]:
        is_outermost = not self._depth and all(future.done() for future in self._futures)
        if is_outermost and self.is_training:
            self._record(target, is_whole)
        self._depth += 1
        try:
            yield
        finally:
            self._depth -= 1

    def goes_on_until(self, future: object) -> None:
        if isinstance(future, concurrent.futures.Future):
            self._futures.append(future)

    def _record(self, target: Any, is_whole: bool) -> None:
        target = target if isinstance(target, str | os.PathLike) else getattr(target, "name", "")
        path = os.fsdecode(target) if isinstance(target, str | os.PathLike) else ""
        absolute = path and os.path.abspath(path)
        self._channel.write(
            r.Save(events.users_line(), path, time.time(), self.has_optimizer, self.forced, absolute, is_whole)
        )
        if not self._kinds:
            sys.addaudithook(self._hear_of_a_rename)
        if threading.current_thread() is not threading.main_thread():
            self._channel.note("background save")
            self._threads.add(threading.current_thread())
        # The first save may be a `best.pt` that no restart reads, so each new kind gets a snapshot.
        stack = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
        kind = (
            *(at for at in stack if events.is_users(at[0])),
            re.sub(r"\d+", "", os.path.basename(path)),
            self.forced,
        )
        self._wants_snapshot |= kind not in self._kinds
        self._kinds.add(kind)

    def _hear_of_a_rename(self, event: str, arguments: tuple[Any, ...]) -> None:
        """A checkpoint may be written under one name, and then get the one by which a restart knows it."""
        if event == "os.rename":
            self._channel.write(r.Moved(*(os.path.abspath(os.fsdecode(each)) for each in arguments[:2])))

    def after_update(self, updates: int) -> None:
        if self._wants_snapshot and self._snapshots < _MOST_SNAPSHOTS and self._channel.orders.takes_snapshots:
            self._snapshots += 1
            self.finish()
            self._channel.wait(r.Pause(updates), until=lambda orders: orders.snapshot_taken >= updates)
        self._wants_snapshot, self.has_optimizer, self.is_training = False, False, True

    def finish(self) -> None:
        """Wait for saves in the background. A pool's thread never ends, so it gets a moment past its last write."""
        concurrent.futures.wait(self._futures, _PATIENCE_SECONDS)
        self._futures.clear()
        while self._threads:
            thread = self._threads.pop()
            while self._depth and thread.is_alive():
                thread.join(0.1)
            thread.join(_THREAD_SECONDS)
