"""Finds the parameters that no rank used, without involving the ranks that used them all.

A rank that is short of gradients signs in to the group's store before it completes the reduction, and reads the
count afterwards. By then every short rank has signed in, since the reduction needed each of them. Only if all ranks
are short can a parameter be unused everywhere, and then all know it, so they can compare notes in a collective.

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
_ONE_READER = 1 << 32  # One counter holds the ranks that signed in, and above them those that have read.


class Census:
    """One for each process group, since its DDP modules reduce in the same order on every rank."""

    def __init__(self, store: torch.distributed.Store, rank: int, size: int) -> None:
        self._store, self._rank, self._size = store, rank, size
        self.reductions = 0
        """Every rank counts each, short or not."""
        self._token: str | None = None
        if rank == 0:
            store.set("ddp/token", os.urandom(8).hex())
        self._set_own_flag("0")

    def _set_own_flag(self, flag: str) -> None:
        self._store.set(key := f"ddp/short/{self._rank}", flag)
        self._store.check([key])  # `set` does not wait for the store.

    def sign_in(self) -> None:
        """For a rank that is short, before it completes the reduction."""
        if self.reductions == 1:
            self._set_own_flag("1")
        else:
            self._store.add(self._key(), 1)

    def all_were_short(self, ranks: Ranks) -> bool:
        """For a rank that has signed in, once the reduction has finished on the device too."""
        if not ranks.all_have(FIX_ID, have_met=True):  # For a model whose constructor was no collective.
            return False
        if self.reductions == 1:
            flags = [f"ddp/short/{rank}" for rank in range(self._size)]
            return set(self._store.multi_get(flags)) == {b"1"}
        readers, short_ranks = divmod(self._store.add(self._key(), _ONE_READER), _ONE_READER)
        if readers >= short_ranks:
            self._store.delete_key(self._key())
        return short_ranks == self._size

    def compare(self, name: str, value: str) -> Callable[[], bool]:
        """Returns whether the next rank has given the same value, to be asked once the next reduction has finished."""
        key, digest = f"{self._key()}/{zlib.crc32(name.encode())}", str(zlib.crc32(value.encode()))
        self._store.compare_set(f"{key}/{self._rank}", "", digest)  # Unlike `set`, it waits for the store.
        return lambda: self._store.compare_set(f"{key}/{(self._rank + 1) % self._size}", "", "none") == digest.encode()

    def _key(self) -> str:
        # Unlike `get`, this does not wait for a first rank that lacks the fix.
        self._token = self._token or self._store.compare_set("ddp/token", "", "none").decode()
        return f"ddp/{self._token}/{self.reductions}"


def census_of(ranks: Ranks) -> Census | None:
    """`None` with no peers. Call it before the group's first reduction."""
    if not ranks.has_peers:
        return None
    census = ranks.once("census", lambda: Census(ranks.store, ranks.rank, ranks.size))
    ranks.announce(FIX_ID)
    return census
