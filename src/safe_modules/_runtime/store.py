"""Our corner of a process group's key-value store, and how the ranks agree through it that all have a fix on."""

from __future__ import annotations

import contextlib
import datetime
import itertools
import time
import weakref
from typing import Any

import torch.distributed as dist

RANKS_NAMED = 8

_stores: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def has_peers(group: Any) -> bool:
    """The fake back end, which dry runs use, only pretends to have other ranks."""
    return group is not None and group.size() > 1 and "fake" not in backend_names(group)


def backend_names(group: Any) -> set[str]:
    try:
        name = dist.get_backend(group).lower()
        name = dist.get_backend_config(group).lower() if name == "undefined" else name  # The script has named none.
        return {part.rpartition(":")[2] for part in name.split(",")}
    except ValueError:  # A group that the program made without torch's functions.
        return set()


def timeout_of(group: Any) -> datetime.timedelta:
    options = (getattr(group._get_backend(device), "options", None) for device in group._device_types)
    return max(filter(None, (getattr(each, "_timeout", None) for each in options)), default=dist.default_pg_timeout)


def store_of(group: Any) -> Any:
    """For a group that has peers. `None` if it has no store, as on MPI."""
    if group not in _stores:
        _stores[group] = _find_store(group)
    return _stores[group]


def stores_of(group: Any) -> tuple[Any, Any]:
    """The group's own, and the one beneath all its prefixes. A group that the script built by hand may have none."""
    try:
        store = base = dist.distributed_c10d._get_process_group_store(group)
    except KeyError:
        return None, None
    while isinstance(base, dist.PrefixStore):
        base = base.underlying_store
    return store, base


def _find_store(group: Any) -> Any:
    try:
        store = dist.distributed_c10d._get_process_group_store(group)
        store.add("safe_modules/probe", 0)
    except dist.DistError:  # There is one, and it is failing. Peers that still reach it would not agree with us.
        raise
    except (KeyError, RuntimeError):
        return None
    return dist.PrefixStore(f"safe_modules/{group.size()}", store)  # An elastic restart may change the size.


class Agreement:
    """One rank's part, for one fix. Building it announces the fix, and does not wait. All ranks get the same answer.

    The store outlives a torchrun restart, from which a rank may come back without the fix. So each announcement draws a
    ticket from a counter, and a verdict of "on" records how many had been drawn. One that is older than a rank's ticket
    is an earlier attempt's, and stands only if every rank has announced again since.
    """

    def __init__(self, store: Any, fix_id: str, rank: int, size: int) -> None:
        self._store, self._id, self._size = store, fix_id, size
        if store.add(f"{fix_id}/{rank}", 1) == 1:
            store.add(f"{fix_id}/count", 1)
        self._ticket = store.add(f"{fix_id}/tickets", 1)
        self._verdict = ""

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
        self._verdict = verdict
        return None if verdict.isdigit() else verdict

    def is_unanimous(self, topic: str, is_in_favour: bool, seconds: float) -> bool:
        """The first rank to know decides. The verdict of ranks that have met tells this attempt from earlier ones."""
        key = f"{self._id}/{self._verdict}/{topic}"
        is_last = is_in_favour and self._store.add(f"{key}/votes", 1) == self._size
        began = time.monotonic()
        # The store's own `wait` logs an alarming warning when it gives up.
        while is_in_favour and not is_last and (waited := time.monotonic() - began) < seconds:
            if self._store.check([key]):
                break
            time.sleep(min(0.001 + waited / 10, 0.5))
        return bool(self._store.compare_set(key, "", "yes" if is_last else "no") == b"yes")
