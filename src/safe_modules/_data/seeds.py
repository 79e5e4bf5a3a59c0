"""Gives every rank's seedable sampler one seed, where no call is collective.

One rank may prepare or iterate a loader alone, so the seed goes through the store, and these hold it together:

- Loaders are paired by where they were prepared, which is the whole call stack, and by how often the rank's seed had
  changed there. A count of calls would slip for good after one that a rank made alone.
- The store outlives a restart. Each rank counts its lives there, and takes a seed only from a rank in the same life.
- The first seed to be written wins. That is rank 0's unless it is late, so time decides whose seed it is, but never
  whether the ranks agree.
"""

from __future__ import annotations

import contextlib
import datetime
import os
import traceback
import zlib
from typing import Any

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.ranks import Ranks

_PATIENCE = datetime.timedelta(seconds=20)
_FIRST_RANKS_LATEST = "seed/latest"


def life_of(ranks: Ranks) -> int:
    """The sooner after its start that a process asks, the fewer accidents can leave one rank's count behind."""
    return ranks.once("life", lambda: ranks.store.add(f"life/{ranks.rank}", 1))


class Seed:
    """For the loaders prepared at one place, for as long as this rank's own seed stays the same."""

    def __init__(self, own: int, place: str, previous: Seed | None) -> None:
        self.own = own
        self._number: int = previous._number + 1 if previous else 0
        self._name = f"{place}/{self._number}"
        self._waits: bool = previous._waits if previous else True
        self._agreed: int | None = None

    def agreed(self, ranks: Ranks, report: Reporter) -> int:
        if self._agreed is None:
            key = f"seed/{life_of(ranks)}/{self._name}"
            if ranks.rank and not ranks.store.check([key]):
                self._wait_for_first_rank(ranks, key, report)
            writer, seed = map(int, ranks.store.compare_set(key, "", f"{ranks.rank} {self.own}").split())
            if ranks.store.add(f"{key}/readers", 1) == ranks.size:
                ranks.store.delete_key(key)
                ranks.store.delete_key(f"{key}/readers")
            if seed != self.own and ranks.rank and _first_ranks_latest(ranks) == self.own:
                # Whatever it had before, it has our seed now.
                seed = self.own
            is_current = seed == self.own or ranks.store.add(f"life/{writer}", 0) == life_of(ranks)
            if not is_current:
                self._warn(report)
            self._agreed = seed if is_current else self.own
        return self._agreed

    def _wait_for_first_rank(self, ranks: Ranks, key: str, report: Reporter) -> None:
        if self._waits and _first_ranks_latest(ranks) != self.own:
            with contextlib.suppress(RuntimeError):
                ranks.store.wait([key], _PATIENCE)
                return
            self._waits = False  # This rank may be alone here, and should not lose the time again.
        if _first_ranks_latest(ranks) not in (None, self.own) and not ranks.store.check([key]):
            self._warn(report)

    def _warn(self, report: Reporter) -> None:
        report.warn(
            f"found no loader on rank 0 to pair this one with, so it shuffles with this rank's own seed, {self.own}. "
            "If other ranks read the same data with other seeds, their shares overlap: give all ranks one data_seed.",
            topic="unpaired",
        )


def note_loader(ranks: Ranks, sampler: Any, report: Reporter) -> Seed:
    """Call it where the loader is prepared. It never waits."""
    frames = (
        (os.path.basename(frame.f_code.co_filename), line)
        for frame, line in traceback.walk_stack(None)
        if not frame.f_globals.get("__name__", "").startswith(("safe_modules.engine", "safe_modules.fixes"))
    )
    place, own = f"{zlib.crc32(repr(list(frames)).encode()):x}", int(sampler.initial_seed)
    seeds = ranks.once("seeds", dict[str, Seed])
    if place not in seeds or seeds[place].own != own:
        seeds[place] = Seed(own, place, seeds.get(place))
        if ranks.rank == 0:
            seeds[place].agreed(ranks, report)
            ranks.store.set(_FIRST_RANKS_LATEST, f"{life_of(ranks)} {own}")
    return seeds[place]


def _first_ranks_latest(ranks: Ranks) -> int | None:
    """The seed of the last loader that rank 0 has prepared in this life, wherever that was."""
    if not ranks.store.check([_FIRST_RANKS_LATEST]):
        return None
    life, seed = map(int, ranks.store.get(_FIRST_RANKS_LATEST).split())
    return seed if life == ranks.store.add("life/0", 0) else None
