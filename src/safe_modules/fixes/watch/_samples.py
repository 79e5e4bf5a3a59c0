"""Compares values that should be equal on all ranks of a group, each rank with the next one only.

A rank keeps one entry on the board, with its latest samples. The first that sees a difference reads all the entries,
asks its neighbour for the details, and speaks for the job.
"""

from __future__ import annotations

import collections
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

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
    """Of two ranks that differ. One is missing if it has not answered."""

    last_equal_step: int | None


class Sample(NamedTuple):
    """It refers to no tensor, model or group."""

    watcher: Fix
    series: str
    position: str
    """Samples are compared if they have the same series and position."""

    members: Sequence[int]
    step: int
    digest: int
    details: Callable[[], Any]
    explain: Callable[[Difference], Finding]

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


class Comparison:
    def __init__(self, calls: RollCall) -> None:
        self._calls, self._board = calls, calls.board
        self._kept: dict[str, _Kept] = {}
        self._posted_at = 0
        self._case: _Kept | None = None
        self._closed: set[str] = set()
        calls.answerers["details"] = lambda key: self._kept[key].sample.details() if key in self._kept else None

    def tick(self) -> None:
        has_changed = bool(offered)
        while offered:
            sample = offered.popleft()
            self._kept[sample.key] = _Kept(sample)
        self._kept = dict(list(self._kept.items())[-_KEPT:])
        if self._kept and (has_changed or self._posted_at != self._board.stamp):  # A rank may have joined since.
            self._posted_at = self._board.stamp
            entry = {key: each.sample.digest for key, each in self._kept.items()}
            self._board.post(f"samples/{self._board.rank}", entry)
        self._compare()
        if self._case is not None:
            self._investigate(self._case.sample)

    def _neighbour(self, sample: Sample) -> int:
        return sample.members[(sample.members.index(self._board.rank) + 1) % len(sample.members)]

    def _compare(self) -> None:
        entries: dict[int, dict[str, int]] = {}
        for each in self._kept.values():
            each.ticks += 1
            if each.is_equal is None and each.ticks.bit_count() == 1 and 1 < each.ticks <= _MOST_TICKS:
                if (neighbour := self._neighbour(each.sample)) not in entries:
                    entries[neighbour] = self._board.read(f"samples/{neighbour}") or {}
                if (theirs := entries[neighbour].get(each.sample.key)) is not None:
                    each.is_equal = theirs == each.sample.digest
            watcher = each.sample.watcher
            if each.is_equal is False and self._case is None and watcher.id not in self._closed:
                self._closed.add(watcher.id)
                self._case = each if self._board.claim(f"said/{watcher.id}") else None

    def _investigate(self, sample: Sample) -> None:
        details = self._calls.ask("details", sample.key, among=[self._neighbour(sample)])
        if details is None:
            return
        self._case, sides = None, collections.defaultdict(list)
        for rank in sample.members:
            if (digest := (self._board.read(f"samples/{rank}") or {}).get(sample.key)) is not None:
                sides[digest].append(rank)
        earlier = (each.sample for each in self._kept.values() if each.is_equal and each.sample.series == sample.series)
        difference = Difference(
            sorted(sides.values(), key=len, reverse=True),
            {rank: each for rank, each in (details | {self._board.rank: sample.details()}).items() if each is not None},
            max((each.step for each in earlier if each.step <= sample.step), default=None),
        )
        self._calls.say(sample.watcher, sample.explain(difference))
