"""Checks that every rank of a group has a fix on, before that fix communicates.

A collective that only some ranks make corrupts the others' sums with no error. So this check uses the group's
key-value store and is no collective itself. It costs each rank a fixed number of store calls.
"""

from __future__ import annotations

import math
import os
from typing import Any

TIMEOUT_VARIABLE = "SAFE_MODULES_AGREEMENT_TIMEOUT"
DEFAULT_TIMEOUT_SECONDS = 60.0
TIMEOUT_AFTER_A_COLLECTIVE_SECONDS = 15.0


class Agreement:
    """Creating one announces this rank, without waiting. Calling it waits for the others' announcements."""

    def __init__(self, fix_id: str, store: Any, rank: int, ranks: list[int]) -> None:
        self._fix_id = fix_id
        self._store = store
        self._ranks = ranks
        self._timeout = _timeout()
        self._key = f"safe_modules/agreement/{fix_id}"
        self._reached = False
        if store.add(f"{self._key}/rank/{rank}", 1) == 1:
            store.append(f"{self._key}/present", f"{rank} ")
            if store.add(f"{self._key}/count", 1) >= len(ranks):
                store.set(f"{self._key}/complete", "1")

    def __call__(self, just_synchronised: bool = False) -> None:
        """Ranks that have just left a collective together cannot be far apart, and are given less time."""
        import datetime

        if self._reached:
            return
        timeout = self._timeout or (
            TIMEOUT_AFTER_A_COLLECTIVE_SECONDS if just_synchronised else DEFAULT_TIMEOUT_SECONDS
        )
        try:
            self._store.wait([f"{self._key}/complete"], datetime.timedelta(seconds=timeout))
        except RuntimeError:
            present = set(map(int, self._store.get(f"{self._key}/present").split()))
            if absent := [rank for rank in self._ranks if rank not in present]:
                raise RuntimeError(
                    f"safe_modules: [{self._fix_id}] communicates, so every rank needs it, but after "
                    f"{timeout:g} s it is not on in rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}. "
                    f"Call patch_all() alike on every rank, or raise {TIMEOUT_VARIABLE} if they are only slow."
                ) from None
        self._reached = True

    def __deepcopy__(self, memo: dict[int, Any]) -> Agreement:
        return self


def _timeout() -> float | None:
    text = os.environ.get(TIMEOUT_VARIABLE, "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not 0 < seconds < math.inf:
        raise ValueError(f"{TIMEOUT_VARIABLE} must be a positive number of seconds, not {text!r}")
    return seconds
