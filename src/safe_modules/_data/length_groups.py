"""Keeps the shuffle of Trainer's length-grouped sampler alike on all ranks, and across a resume."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from safe_modules._runtime.ranks import Ranks
from safe_modules._saves import versioned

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
        versioned.write(Path(folder, FILE), VERSION, random_state=shuffle.random_state)


def read(folder: str) -> Tensor | None:
    return versioned.read(Path(folder, FILE), VERSION, "random_state")
