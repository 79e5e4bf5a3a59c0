"""Finds out through a store whether every rank has a fix on, so that all of them get the same answer.

The store outlives a torchrun restart, from which a rank may come back without the fix. So each announcement draws a
ticket from a counter, and a verdict of "on" records how many had been drawn. One that is older than a rank's ticket is
an earlier attempt's, and stands only if every rank has announced again since.
"""

from __future__ import annotations

import contextlib
import datetime
import itertools
from typing import Any

RANKS_NAMED = 8


class Agreement:
    """One rank's part, for one fix. Building it announces the fix, and does not wait."""

    def __init__(self, store: Any, fix_id: str, rank: int, size: int) -> None:
        self._store, self._id, self._size = store, fix_id, size
        if store.add(f"{fix_id}/{rank}", 1) == 1:
            store.add(f"{fix_id}/count", 1)
        self._ticket = store.add(f"{fix_id}/tickets", 1)

    def absent_ranks(self, patience: datetime.timedelta | None) -> list[int]:
        """The first few that have never announced, after waiting that long for them."""
        if self._store.add(f"{self._id}/count", 0) >= self._size:
            return []
        keys = [f"{self._id}/{rank}" for rank in range(self._size)]  # An attempt may have died between two adds.
        if patience is not None:
            with contextlib.suppress(RuntimeError):
                self._store.wait(keys, patience)
        if self._store.check(keys):
            return []
        missing = (rank for rank, key in enumerate(keys) if not self._store.check([key]))
        return list(itertools.islice(missing, RANKS_NAMED))

    def objection(self, own: str | None, have_met: bool) -> str | None:
        """Why the fix is off, or `None`. The first rank to ask decides, with its `own` objection if it has one.

        Only once the ranks have met, after announcing, can a rank that is gone be told from one that is slow.
        """
        key, tickets = f"{self._id}/verdict", self._store.add(f"{self._id}/tickets", 0) if have_met else 0
        verdict = self._store.compare_set(key, "", own or str(tickets)).decode()
        if have_met and verdict.isdigit() and int(verdict) < self._ticket:
            is_complete = tickets - int(verdict) >= self._size
            renewed = str(tickets) if is_complete else "a rank has come back from a restart without it."
            verdict = self._store.compare_set(key, verdict, renewed).decode()
        return None if verdict.isdigit() else verdict
