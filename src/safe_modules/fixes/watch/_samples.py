"""Compares values that should be equal on all ranks of a group, each rank with the next one only.

A rank keeps one entry on the board, with its latest samples. The first that sees a difference asks its neighbour for
the details. If they show a fault, it reads all the entries, and speaks for the job.
"""

from __future__ import annotations

import collections
import operator
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch._findings import Finding
from safe_modules.fixes.watch._roll_call import RollCall

_KEPT = 32
_MOST_TICKS = 128
"""A neighbour's sample may never come. It is looked for after 1, 2, 4 and so on up to this many ticks."""


class Difference(NamedTuple):
    sides: list[list[int]]
    """The ranks that agree with each other, the largest side first."""

    details: dict[int, Any]
    """Of two ranks that differ."""

    last_equal_step: int | None


class Judge(Protocol):
    def is_harmless(self, details: dict[int, Any]) -> bool: ...

    def explain(self, difference: Difference) -> Finding: ...


class Sample(NamedTuple):
    """It refers to no tensor, model or group."""

    watcher: Fix
    series: str
    position: str
    """Samples are compared if they have the same series and position."""

    members: Sequence[int]
    step: int

    digests: tuple[int, ...]
    """Two ranks agree if they do in any one of them."""

    details: Callable[[], Any]
    judge: Judge

    @property
    def key(self) -> str:
        return f"{self.series}/{self.position}"


offered: collections.deque[Sample] = collections.deque(maxlen=_KEPT)
"""From any thread."""


def digest_of(value: object) -> int:
    return zlib.crc32(repr(value).encode())


@dataclass
class _Kept:
    sample: Sample
    ticks: int = 0
    is_equal: bool | None = None
    is_taken_up: bool = False


class Comparison:
    def __init__(self, calls: RollCall) -> None:
        self._calls, self._board = calls, calls.board
        self._kept: dict[str, _Kept] = {}
        self._posted_at = 0
        self._case: _Kept | None = None
        self._said: set[str] = set()
        self._ticks_to_next_case = 0
        calls.answerers["details"] = lambda key: self._kept[key].sample.details() if key in self._kept else None

    def tick(self) -> None:
        has_changed = bool(offered)
        while offered:
            sample = offered.popleft()
            self._kept[sample.key] = _Kept(sample)
        self._kept = dict(list(self._kept.items())[-_KEPT:])
        if self._kept and (has_changed or self._posted_at != self._board.stamp):  # A rank may have joined since.
            self._posted_at = self._board.stamp
            entry = {key: each.sample.digests for key, each in self._kept.items()}
            self._board.post(f"samples/{self._board.rank}", entry)
        self._compare()
        self._take_up_a_case()
        if self._case is not None:
            self._investigate(self._case.sample)

    def _neighbour(self, sample: Sample) -> int:
        return sample.members[(sample.members.index(self._board.rank) + 1) % len(sample.members)]

    def _compare(self) -> None:
        entries: dict[int, dict[str, list[int]]] = {}
        for each in self._kept.values():
            each.ticks += 1
            if each.is_equal is None and each.ticks.bit_count() == 1 and 1 < each.ticks <= _MOST_TICKS:
                if (neighbour := self._neighbour(each.sample)) not in entries:
                    entries[neighbour] = self._board.read(f"samples/{neighbour}") or {}
                if (theirs := entries[neighbour].get(each.sample.key)) is not None:
                    each.is_equal = any(map(operator.eq, theirs, each.sample.digests))

    def _take_up_a_case(self) -> None:
        """The earliest difference. The rank that has claimed it gets some time, before a later one is claimed."""
        self._ticks_to_next_case -= 1
        unequal = (each for each in self._kept.values() if each.is_equal is False and not each.is_taken_up)
        case = next((each for each in unequal if each.sample.watcher.id not in self._said), None)
        if case is None or self._case is not None or self._ticks_to_next_case > 0:
            return
        case.is_taken_up, self._ticks_to_next_case, watcher = True, 3, case.sample.watcher.id
        if self._board.read(f"said/{watcher}"):
            self._said.add(watcher)
        elif self._board.claim(f"case/{watcher}", case.sample.key, is_over=lambda key: key != case.sample.key):
            self._case = case

    def _investigate(self, sample: Sample) -> None:
        answers = self._calls.ask("details", sample.key, among=[self._neighbour(sample)])
        if answers is None:
            return
        self._case, sides = None, collections.defaultdict(list)
        details = {rank: each for rank, each in (answers | {self._board.rank: sample.details()}).items() if each}
        if len(details) < 2 or sample.judge.is_harmless(details) or not self._board.claim(f"said/{sample.watcher.id}"):
            return
        for rank in sample.members:
            if digests := (self._board.read(f"samples/{rank}") or {}).get(sample.key):
                sides[digests[0]].append(rank)
        earlier = (each.sample for each in self._kept.values() if each.is_equal and each.sample.series == sample.series)
        last_equal_step = max((each.step for each in earlier if each.step <= sample.step), default=None)
        difference = Difference(sorted(sides.values(), key=len, reverse=True), details, last_equal_step)
        self._calls.say(sample.watcher, sample.judge.explain(difference))
