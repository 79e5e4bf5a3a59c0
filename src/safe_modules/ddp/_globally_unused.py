"""Finds the parameters that no rank used, without involving the ranks that used them all.

A rank that has unused parameters adds itself to a count in the group's store before it finishes the reduction, and
reads the count afterwards. By then every such rank has been counted, since the reduction needed each of them. A
parameter can be globally unused only if the count has all ranks. Then all know that, and can all-reduce a bitmap.

The store outlives a restart, and an attempt that died may have left a count behind. So the keys hold a token that the
first rank draws. It is known to be this attempt's once the ranks have reduced together. For that first reduction, each
rank overwrites a flag of its own instead.
"""

from __future__ import annotations

import os
import zlib
from collections.abc import Callable

import torch

from safe_modules._runtime.ranks import Ranks

FIX_ID = "torch.ddp-unused-parameters"
_ONE_READER = 1 << 32  # One counter holds the ranks with unused parameters, and above them those that have read it.


class UnusedCount:
    """One for each process group, since its DDP modules reduce in the same order on every rank."""

    def __init__(self, store: torch.distributed.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self._reductions = 0
        self._token: str | None = None
        if rank == 0:
            store.set("ddp/token", os.urandom(8).hex())
        self._set_own_flag("0")

    def _set_own_flag(self, flag: str) -> None:
        self._store.set(key := f"ddp/short/{self._rank}", flag)
        self._store.check([key])  # `set` does not wait for the store.

    def before_reduction(self, has_unused: bool) -> bool:
        """Returns whether the host must wait until the reduction has finished on the device.

        Only then have the other ranks surely been counted, and is the token surely this attempt's.
        """
        self._reductions += 1
        if has_unused and self._reductions == 1:
            self._set_own_flag("1")
        elif has_unused:
            self._store.add(self._key(), 1)
        return has_unused or self._reductions == 1

    def has_all_ranks(self, ranks: Ranks) -> bool:
        """For a rank that has unused parameters, after the reduction."""
        if not ranks.all_have(FIX_ID, have_met=True):  # For a model whose constructor was no collective.
            return False
        if self._reductions == 1:
            flags = [f"ddp/short/{rank}" for rank in range(self._size)]
            return set(self._store.multi_get(flags)) == {b"1"}
        readers, counted = divmod(self._store.add(self._key(), _ONE_READER), _ONE_READER)
        if readers >= counted:
            self._store.delete_key(self._key())
        return counted == self._size

    def compare(self, name: str, value: str) -> Callable[[], bool]:
        """Returns whether the next rank has given the same value, to be asked once the next reduction has finished."""
        key, digest = f"{self._key()}/{zlib.crc32(name.encode())}", str(zlib.crc32(value.encode()))
        self._store.compare_set(f"{key}/{self._rank}", "", digest)  # Unlike `set`, it waits for the store.
        return lambda: self._store.compare_set(f"{key}/{(self._rank + 1) % self._size}", "", "none") == digest.encode()

    def _key(self) -> str:
        # Unlike `get`, this does not wait for a first rank that lacks the fix.
        self._token = self._token or self._store.compare_set("ddp/token", "", "none").decode()
        return f"ddp/{self._token}/{self._reductions}"


def unused_count_of(ranks: Ranks) -> UnusedCount | None:
    """`None` with no peers. Call it before the group's first reduction."""
    if not ranks.has_peers:
        return None
    count = ranks.once("unused count", lambda: UnusedCount(ranks.store, ranks.rank, ranks.size))
    ranks.announce(FIX_ID)
    return count
