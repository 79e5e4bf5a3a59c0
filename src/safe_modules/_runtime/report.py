"""The file in which a rank records its versions, its fixes' states and what fired. docs/reports.md has the format.

A rank may be killed at any moment, so the file is replaced whenever there is news. A count that merely goes up is no
news: it is written when it has doubled, and otherwise by a timer.
"""

from __future__ import annotations

import atexit
import contextlib
import datetime
import itertools
import json
import os
import re
import socket
import sys
import threading
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import events, job

FORMAT = 1
_LONGEST_DELAY_SECONDS, _LONGEST_MESSAGE = 60, 4000
_PARENTS_RANK = "_SAFE_MODULES_REPORTED_RANK"
_LAUNCHERS = re.compile(
    r"(.*/)?(torchrun|accelerate|accelerate-launch|deepspeed|ds|safe-modules)"
    r"|torch\.distributed\.(run|launch)|deepspeed\.launcher\.\w+|accelerate\.commands\.\w+|safe_modules"
)


class JobReport:
    def __init__(self, folder: str, describe: Callable[[], dict[str, Any]]) -> None:
        """`describe` gives the versions and the fixes' states."""
        self.folder, self.describe = folder, describe
        self._description: dict[str, Any] = {}
        self._begin(os.environ.get(_PARENTS_RANK), is_fork=False)
        os.register_at_fork(after_in_child=lambda: self._begin(str(self._place.rank), is_fork=True))
        atexit.register(self._end)

    def _begin(self, parents_rank: str | None, is_fork: bool) -> None:
        self.trains, self._is_fork = False, is_fork
        self._parents_rank, self._place = parents_rank, job.place()
        self._has_had_group = self._has_ended = False
        self._started = _now()
        self._fired: dict[tuple[str | None, str], dict[str, Any]] = {}
        self._counts_written: dict[tuple[str | None, str], int] = {}
        self._path: str | None = None
        self._written: dict[str, Any] = {}
        self._lock = threading.Lock()
        self._timer: threading.Timer | None = None
        self._delay = 1

    def note(self, fix_id: str | None, kind: str, times: int, message: str, finding: object = None) -> None:
        if (entry := self._fired.get((fix_id, kind))) is None:
            first = {"first": _now(), "where": events.users_line(), "message": ""}
            entry = self._fired[fix_id, kind] = {"id": fix_id, "kind": kind, "count": 0, **first}
        entry["count"] += times
        is_described_now = bool(message) and not entry["message"]
        if finding is not None:  # The latest, since a stall that ended the job may follow one that passed.
            entry["finding"], entry["where"], is_described_now = finding, "", True
        if is_described_now:
            entry["message"] = message[:_LONGEST_MESSAGE]
        if is_described_now or entry["count"] > 2 * self._counts_written.get((fix_id, kind), 0):
            self.refresh()
        else:
            self._refresh_later()

    def _refresh_later(self) -> None:
        if self._timer is None and not self._has_ended:
            self._timer = timer = threading.Timer(self._delay, self._on_time)
            self._delay, timer.daemon = min(2 * self._delay, _LONGEST_DELAY_SECONDS), True
            with contextlib.suppress(RuntimeError):  # The interpreter is shutting down, or has no thread to spare.
                timer.start()

    def _on_time(self) -> None:
        """It keeps off the engine's lock, which a fork made meanwhile would inherit locked."""
        self._timer = None
        self.refresh(with_states=False)

    def _end(self) -> None:
        self._has_ended = True
        self.refresh(patience=5)

    def refresh(self, patience: float = 0, *, with_states: bool = True) -> None:
        if events.job_report is not self:
            return
        try:
            if with_states:  # Outside our lock: it takes the engine's, whose holder may be about to call this.
                self._description = self.describe()
            if not self._lock.acquire(timeout=patience):
                return self._refresh_later()
            try:
                self._write()
            finally:
                self._lock.release()
        except (OSError, ValueError) as error:
            reason = getattr(error, "strerror", None) or error
            events.Reporter().tell(
                f"cannot write the report in {self.folder}: {reason}. The job goes on. To get a report, name a folder "
                "that every rank can write to."
            )

    def _write(self) -> None:
        if job.has_own_group() or not self._has_had_group:  # A rank stays what it was once its group is destroyed.
            self._place, self._has_had_group = job.place(), job.has_own_group()
        entries = self._fired.copy()
        self._counts_written = {
            key: max(each["count"], self._counts_written.get(key, 0)) for key, each in entries.items()
        }
        fired = [dict(entry) for entry in entries.values() if entry["count"] > 0]
        # Such as a loader's worker, which has its parent's rank, or a launcher, which may have one from Slurm.
        is_a_child = self._parents_rank is not None and str(self._place.rank) in (self._parents_rank, "None")
        works = self.trains or self._has_had_group
        is_helper = not works and (is_a_child or _is_launcher())
        if is_helper and all(entry["kind"] == "notes" for entry in fired):
            return
        content = {
            "format": FORMAT,
            **self._place._asdict(),
            "helper": is_helper,
            "works": works,
            "host": socket.gethostname(),
            "pid": os.getpid(),
            "started": self._started,
            "ended": self._has_ended,
            **self._description,
            "fired": fired,
        }
        if content != self._written:
            self._store(json.dumps(content, indent=1), _stem(content))
            self._written = content
            os.environ[_PARENTS_RANK] = str(self._place.rank)
            if self._is_fork and (forks := sys.modules.get("multiprocessing.util")):  # They exit without `atexit`.
                forks.Finalize(None, self._end, exitpriority=0)
                self._is_fork = False

    def _store(self, text: str, stem: str) -> None:
        if self._path is not None and _holds(self._path, self._written):
            if stem == _stem(self._written):
                with open(f"{self._path}.new", "w") as file:
                    file.write(text)
                return os.replace(file.name, self._path)
            os.remove(self._path)
        self._path = _claim(self.folder, stem, text)


def _holds(path: str, content: dict[str, Any]) -> bool:
    """A script may clear its output folder as it starts, and another process may then take the name."""
    with contextlib.suppress(FileNotFoundError, ValueError), open(path, "rb") as file:
        return json.load(file) == content
    return False


def _stem(content: dict[str, Any]) -> str:
    stem = "process" if content["rank"] is None else f"rank{content['rank']}"
    return f"{stem}-helper" if content["helper"] else stem


def _claim(folder: str, stem: str, text: str) -> str:
    """A rank's attempts are numbered by the files that are there: nodes count restarts differently, and reruns not."""
    os.makedirs(folder, exist_ok=True)
    paths = (os.path.join(folder, f"{stem}-{number}.json") for number in itertools.count(1))
    while True:
        with contextlib.suppress(FileExistsError), open(path := next(paths), "x") as file:
            try:
                file.write(text)
                file.flush()
            except OSError:  # A full disk would otherwise gain an empty file at each try.
                os.remove(path)
                raise
            return path


def _is_launcher() -> bool:
    pairs = itertools.pairwise(sys.orig_argv)
    program = next((word for before, word in pairs if not word.startswith("-") and before not in ("-X", "-W")), "")
    return _LAUNCHERS.fullmatch(program) is not None


def _now() -> str:
    return datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="milliseconds")
