"""Each process appends its records to a file of its own, and the supervisor reads them as they come."""

from __future__ import annotations

import collections
import os
import pickle
import re
import textwrap
import threading
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safe_modules._check import encoding
from safe_modules._check import records as r

STEPS_AFTER_A_SAVE = 2
"""A schedule that starts over shows only in the second."""


class Writer:
    def __init__(self, folder: Path) -> None:
        self._path, self._lock = folder / f"{time.time_ns()}-{os.getpid()}.trace", threading.Lock()

    def write(self, record: object) -> None:
        line = encoding.encode(record)
        with self._lock, self._path.open("ab") as file:
            file.write(encoding.HEADER * (not file.tell()) + line)


def give_orders(folder: Path, orders: r.Orders) -> None:
    (new := folder / "orders.new").write_bytes(pickle.dumps(orders))
    new.replace(folder / "orders")


def read_orders(folder: Path) -> r.Orders:
    return pickle.loads((folder / "orders").read_bytes())


@dataclass
class Step:
    """An update, with all that led up to it since the one before."""

    update: r.Update
    number: int
    """Among the steps of its own optimizer, from 1."""

    calls: list[r.Call]
    backwards: range
    layouts: dict[str, r.Layout]
    facts: frozenset[str]


@dataclass
class Trace:
    """All that one rank has written so far."""

    hello: r.Hello
    steps: list[Step] = field(default_factory=list)
    calls: list[r.Call] = field(default_factory=list)
    second_calls: list[r.SecondCall] = field(default_factory=list)
    backwards: list[r.Backward] = field(default_factory=list)
    epochs: list[r.Epoch] = field(default_factory=list)
    saves: dict[int, list[r.Save]] = field(default_factory=dict)
    """By how many updates came before."""

    moves: list[r.Moved] = field(default_factory=list)
    receivers: set[int] = field(default_factory=set)
    newest_load: float = 0.0
    layouts: dict[str, r.Layout] = field(default_factory=dict)
    facts: set[str] = field(default_factory=set)
    fired: frozenset[str] = frozenset()
    troubles: dict[str, str] = field(default_factory=dict)
    waiting: r.Waiting = field(default_factory=r.Waiting)
    last_wait: r.Waiting = field(default_factory=r.Waiting)
    waiting_since: float = 0.0
    paused_at: int = -1
    parked_at: int = -1
    failure: r.Failed | None = None
    has_ended: bool = False
    _counts: collections.Counter[int | None] = field(default_factory=collections.Counter)
    _calls_taken: int = 0

    @property
    def rank(self) -> int:
        return self.hello.rank

    @property
    def step_count(self) -> int:
        """With several optimizers, that of the busiest."""
        return max(self._counts.values(), default=0)

    def add(self, record: Any) -> None:
        match record:
            case r.Hello():
                self.hello = record
            case r.Layouts(changed):
                self.layouts = self.layouts | changed
            case r.Call():
                self.calls.append(record)
            case r.SecondCall():
                self.second_calls.append(record)
            case r.Backward():
                self.backwards.append(record)
            case r.Update():
                self._add_step(record)
            case r.Epoch():
                self.epochs.append(record)
            case r.Save():
                self.saves.setdefault(len(self.steps), []).append(record)
            case r.Moved():
                self.moves.append(record)
            case r.Sent(rank):
                self.receivers.add(rank)
            case r.Load(modified):
                self.newest_load = max(self.newest_load, modified)
            case r.Fact(name):
                self.facts.add(name)
            case r.Fired(ids):
                self.fired |= ids
            case r.Trouble(topic, reason):
                self.troubles.setdefault(topic, reason)
            case r.Waiting():
                self.waiting, self.waiting_since = record, time.monotonic()
                self.last_wait = record if record.collectives else self.last_wait
            case r.Pause(updates):
                self.paused_at = updates
            case r.Parked(steps):
                self.parked_at = steps
            case r.Failed():
                self.failure = record
            case r.Ended():
                self.has_ended = True

    def _add_step(self, update: r.Update) -> None:
        if update.optimizer is not None and self._counts.pop(None, 0):  # The weights were only being nudged.
            self.steps, self._calls_taken = [], 0
        self._counts[update.optimizer] += 1
        backwards = range(self.steps[-1].backwards.stop if self.steps else 0, len(self.backwards))
        calls, self._calls_taken = self.calls[self._calls_taken :], len(self.calls)
        number = self._counts[update.optimizer]
        self.steps.append(Step(update, number, calls, backwards, self.layouts, frozenset(self.facts)))


class Reader:
    def __init__(self, folder: Path, pattern: str = "**/*.trace") -> None:
        self._folder, self._pattern = folder, pattern
        self._offsets: dict[Path, int] = collections.defaultdict(int)
        self._traces: dict[Path, Trace] = {}

    def read(self) -> list[Trace]:
        """One for each rank, in order. Of several processes with one rank, it is the first that trains in a group."""
        for path in sorted(self._folder.glob(self._pattern)):
            try:
                self._read_on(path)
            except (ValueError, AttributeError, TypeError) as error:
                raise ValueError(f"{path.name}: {error}") from None
        chosen: dict[int, Trace] = {}
        for trace in sorted(self._traces.values(), key=_precedence):
            chosen.setdefault(trace.rank, trace)
        return [chosen[rank] for rank in sorted(chosen)]

    def rank_in_two_parts(self) -> int | None:
        places = {(trace.rank, path.parent) for path, trace in self._traces.items() if trace.backwards}
        counts = collections.Counter(rank for rank, _ in places)
        return next((rank for rank, times in counts.items() if times > 1), None)

    def _read_on(self, path: Path) -> None:
        with path.open("rb") as file:
            file.seek(self._offsets[path])
            while (line := file.readline()).endswith(b"\n"):  # One with no end is being written.
                if not self._offsets[path]:
                    encoding.check_header(line)
                elif path in self._traces:
                    self._traces[path].add(encoding.decode(line))
                else:
                    self._traces[path] = Trace(hello := encoding.decode(line))
                    if not isinstance(hello, r.Hello):
                        raise ValueError("it does not say whose trace it is")
                self._offsets[path] = file.tell()


def _precedence(trace: Trace) -> tuple[bool, int, bool]:
    return not trace.backwards, -trace.hello.world_size, trace.has_ended and not trace.backwards


@dataclass
class Run:
    """The traces of one run of the command, and how it ended."""

    folder: Path
    layers: Path
    ranks: list[Trace] = field(default_factory=list)
    snapshot: Path | None = None
    """The files as they were after the last new kind of save that some steps followed."""

    ran_to_its_end: bool = False
    is_deadlocked: bool = False
    has_timed_out: bool = False
    error: str = ""
    """What went wrong, in a few words."""

    output: str = ""
    """The job's own account of that."""

    @property
    def step_count(self) -> int:
        return min((trace.step_count for trace in self.ranks if trace.steps), default=0)

    @property
    def steps_of_all(self) -> int:
        """How many updates, of any optimizer, every rank that trains has made."""
        return min((len(trace.steps) for trace in self.ranks if trace.backwards or trace.steps), default=0)

    @property
    def paused_at(self) -> int:
        """How many updates the last snapshot follows, or -1."""
        return max((trace.paused_at for trace in self.ranks), default=-1)

    @property
    def trainers(self) -> list[Trace]:
        return [trace for trace in self.ranks if trace.steps]

    def stages(self) -> dict[int, int]:
        """By rank, its place among the ranks that pass activations to each other. With no pipeline, that is 0."""
        lines = {trace.rank: {trace.rank} for trace in self.ranks}
        for trace in self.ranks:
            others = trace.receivers.difference(*(each.peers for each in trace.layouts.values()))
            joined = lines[trace.rank].union(*(lines.get(each, ()) for each in others))
            lines |= dict.fromkeys(joined, joined)
        return {rank: sorted(line).index(rank) for rank, line in lines.items()}

    @property
    def facts(self) -> set[str]:
        return set().union(*(trace.facts for trace in self.ranks))

    @property
    def fired(self) -> set[str]:
        return set().union(*(trace.fired for trace in self.ranks))

    @property
    def saves(self) -> dict[int, list[r.Save]]:
        """By how many updates came before. One that comes before all training is no checkpoint."""
        found: dict[int, list[r.Save]] = {}
        for trace in self.ranks:
            for updates, saves in trace.saves.items():
                found.setdefault(updates, []).extend(saves)
        return {updates: found[updates] for updates in sorted(found) if updates}

    @property
    def last_words(self) -> str:
        """The job's error, in one line."""
        lines = re.findall(r"(?m)^\S*(?:Error|Exception)\b.*", self.output) or self.output.strip().splitlines() or [""]
        return textwrap.shorten(lines[-1], 240)

    def blame_the_first_failure(self) -> bool:
        failed = sorted((each.failure.time, each.rank, each.failure.traceback) for each in self.ranks if each.failure)
        if failed:
            self.error, self.output = f"crashed on rank {failed[0][1]}", failed[0][2].rstrip()
        return bool(failed)

    def trouble(self, *topics: str) -> str:
        return next((trace.troubles[topic] for trace in self.ranks for topic in topics if topic in trace.troubles), "")
