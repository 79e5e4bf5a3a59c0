"""A rank's line to the supervisor."""

from __future__ import annotations

import atexit
import contextlib
import io
import multiprocessing.util
import os
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from safe_modules._check import records as r
from safe_modules._check.observer import waiting
from safe_modules._check.trace import Writer, read_orders
from safe_modules._runtime import events, job

_POLL_SECONDS = 0.02


class Channel:
    """It stays closed in a process that neither joins a group nor trains."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.orders = folder, read_orders(folder)
        self.is_a_ranks_fork = False
        self._writer: Writer | None = None
        self._place: job.Place | None = None
        self._facts: set[str] = set()
        self._newest_load = 0.0
        self._fired: frozenset[str] = frozenset()
        os.register_at_fork(after_in_child=self._leave_to_parent)

    def open(self) -> None:
        if self.is_a_ranks_fork:
            return
        if is_new := self._writer is None:
            self._writer = Writer(self.folder)
        # A rank stays what it was once its group is destroyed.
        if (is_new or job.has_own_group()) and (place := job.place()) != self._place:
            self._place = place
            self.write(r.Hello(place.rank or 0, place.world_size, sys.executable, list(sys.path), os.getcwd()))
        if is_new:
            for name in self._facts:
                self.write(r.Fact(name))
            self.write(r.Load(self._newest_load))
            self._hear_of_the_end()
            waiting.watch(self.write)

    def write(self, record: object) -> None:
        if self._writer is not None:
            # A trace begins by saying whose it is, even if a fix has fired already.
            if not isinstance(record, r.Hello) and (fired := events.fired()) != self._fired:
                self._fired = fired
                self._writer.write(r.Fired(fired))
            self._writer.write(record)

    def note(self, fact: str) -> None:
        if fact not in self._facts:
            self._facts.add(fact)
            self.write(r.Fact(fact))

    def loads(self, source: Any) -> None:
        with contextlib.suppress(OSError, TypeError, ValueError):  # It is missing, or in memory.
            modified = os.path.getmtime(source.fileno() if isinstance(source, io.IOBase) else source)
            if modified > self._newest_load:
                self._newest_load = modified
                self.write(r.Load(modified))

    @contextlib.contextmanager
    def containing(self, topic: str) -> Iterator[None]:
        """Our own trouble costs a check, and never ends the job."""
        try:
            yield
        except Exception as error:
            self.write(r.Trouble(topic, str(error).strip().partition("\n")[0][:200] or type(error).__name__))

    def wait(self, record: object, until: Callable[[r.Orders], bool]) -> None:
        self.orders = read_orders(self.folder)
        if not until(self.orders):
            self.write(record)
        while not until(self.orders):
            time.sleep(_POLL_SECONDS)
            self.orders = read_orders(self.folder)

    def _hear_of_the_end(self) -> None:
        previous = sys.excepthook

        def excepthook(kind: Any, error: BaseException, frames: Any) -> None:
            self.fail(error)
            previous(kind, error, frames)

        sys.excepthook = excepthook
        if multiprocessing.parent_process() is None:
            atexit.register(self.write, r.Ended())
        else:  # Such a process skips `atexit`.
            multiprocessing.util.Finalize(None, self.write, (r.Ended(),), exitpriority=0)

    def fail(self, error: BaseException) -> None:
        summary = traceback.TracebackException.from_exception(error)
        ours = os.path.dirname(os.path.dirname(__file__))
        summary.stack[:] = [frame for frame in summary.stack if not frame.filename.startswith(ours)]
        theirs = [
            f"{os.path.basename(at.filename)}:{at.lineno}" for at in summary.stack if events.is_users(at.filename)
        ]
        self.write(r.Failed("".join(summary.format()), theirs[-1] if theirs else "", time.time()))

    def _leave_to_parent(self) -> None:
        """A loader's worker, unless the parent is only a launcher that forks its ranks."""
        self.is_a_ranks_fork |= self._writer is not None
        self._writer = None
