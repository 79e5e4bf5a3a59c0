"""Finds the parameters that no rank used, without involving the ranks that used them all.

A rank that is short of gradients signs in to the group's store before it completes the reduction, and reads the
result afterwards. By then every short rank has signed in, since the reduction needed each of them.
"""

from __future__ import annotations

import functools
import operator
import os
from typing import Any, cast

import torch.distributed as dist

_ONE_READER = 1 << 32  # One counter holds the ranks that signed in, and above them those that have read.


class Census:
    def __init__(self, group: dist.ProcessGroup, name: str, without_gradient: list[int]) -> None:
        self._ranks = group.size()
        self._mine = without_gradient
        if self._ranks == 1:
            return
        self._store = cast(Any, dist.distributed_c10d._get_process_group_store(group))
        self._key = f"safe_modules/ddp/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{name}"
        self._pattern = f"{sum(1 << index for index in without_gradient):x} "
        # Ranks mostly skip the same parameters, so a pattern that is there already is not sent again.
        if self._pattern.encode().strip() not in self._patterns():
            self._store.append(f"{self._key}/patterns", self._pattern)
        self._store.add(f"{self._key}/ranks", 1)

    def _patterns(self) -> list[bytes]:
        """Sets ours if there are none. Unlike `get`, this never blocks."""
        return self._store.compare_set(f"{self._key}/patterns", "", self._pattern).split()

    def unused_everywhere(self) -> list[int] | None:
        """The parameters that have a gradient on no rank, or `None` if some rank was not short at all."""
        if self._ranks == 1:
            return self._mine
        common = functools.reduce(operator.and_, (int(pattern, 16) for pattern in self._patterns()))
        readers, short_ranks = divmod(self._store.add(f"{self._key}/ranks", _ONE_READER), _ONE_READER)
        if readers >= short_ranks:
            self._store.delete_key(f"{self._key}/patterns")
            self._store.delete_key(f"{self._key}/ranks")
        return [index for index in self._mine if common >> index & 1] if short_ranks == self._ranks else None
