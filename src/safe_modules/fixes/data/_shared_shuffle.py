"""Keeps length grouping's shuffle alike on all ranks, and finds out when the seedable sampler's is not.

The seedable sampler is iterated where no call is collective. So each rank leaves its latest seeds in the store, and
later looks at the next rank's. Nothing waits, and nothing but a warning depends on it. One seed in common is enough,
since a rank may be an epoch ahead, or have had a preview.
"""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safe_modules._runtime import job
from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.saves import _versioned

_SEEDS_KEPT = 8


def _own(ranks: Ranks) -> collections.deque[str]:
    return ranks.once("seeds", lambda: collections.deque(maxlen=_SEEDS_KEPT))


def publish(ranks: Ranks, seed: int) -> bool:
    """Returns whether it is this rank's first."""
    seeds = _own(ranks)
    if is_new := str(seed) not in seeds:
        seeds.append(str(seed))
        ranks.store.set(f"seeds/{ranks.rank}", " ".join([job.restart_count(), *seeds]))
    return is_new and len(seeds) == 1


def next_rank_differs(ranks: Ranks) -> bool:
    if not ranks.store.check([key := f"seeds/{(ranks.rank + 1) % ranks.size}"]):
        return False
    restarts, *seeds = ranks.store.get(key).decode().split()
    return restarts == job.restart_count() and set(seeds).isdisjoint(_own(ranks))  # The store outlives a restart.


FILE, VERSION = "length_grouping.pt", 1


class Shuffle:
    """One epoch's. Each rank draws as on stock, so its other random numbers stay the same."""

    def __init__(self, saved: Tensor | None, ranks: Ranks) -> None:
        self.random_state = saved
        self.is_drawn = self.was_replaced = False
        self._ranks = ranks

    def draw(self, sampler: Any, iterate: Callable[[Any], Iterator[int]]) -> Iterator[int]:
        generator = sampler.generator
        own = (generator or torch.default_generator).get_state()
        agreed = own if self.random_state is None else self.random_state
        agreed = self._ranks.from_first(agreed)  # Trainer's own pass is beginning, which every rank makes.
        self.random_state, self.is_drawn, self.was_replaced = agreed, True, not torch.equal(own, agreed)
        if generator is not None:
            generator.set_state(agreed)
        indices = iterate(sampler)
        if generator is not None or not self.was_replaced:
            return indices
        sampler.generator = torch.Generator().set_state(agreed)
        try:
            return iterate(sampler)
        finally:
            sampler.generator = None


def save(shuffle: Shuffle, folder: str) -> None:
    if shuffle.random_state is not None:
        _versioned.write(Path(folder, FILE), VERSION, random_state=shuffle.random_state)


def read(folder: str) -> Tensor | None:
    return _versioned.read(Path(folder, FILE), VERSION, "random_state")
