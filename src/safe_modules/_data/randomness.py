"""The sources of randomness that decide what a data loader yields.

A dataset is the user's own object, whatever its attributes are called. So parts are recognised by their classes.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch
from accelerate import PartialState
from accelerate.data_loader import (
    BatchSamplerShard,
    DataLoaderDispatcher,
    DataLoaderShard,
    IterableDatasetShard,
    SeedableRandomSampler,
)
from torch.utils.data import IterableDataset

State = dict[str, Any]

_SLOW_TO_COPY: dict[str, Callable[[], Any]] = {
    "python": random.getstate,
    "numpy": lambda: numpy.random.get_state(legacy=False),  # The legacy form warns for any generator but MT19937.
}


def global_state() -> State:
    return {"torch": torch.get_rng_state()} | {name: copy() for name, copy in _SLOW_TO_COPY.items()}


def storable(state: State | None) -> State | None:
    """Whole, and without numpy's arrays, which `weights_only` refuses."""
    if state is None:
        return None
    state = global_state() | state
    return state | {"numpy": _with_lists(state["numpy"])}


def _with_lists(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _with_lists(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def set_global_state(state: State | None) -> None:
    setters: dict[str, Any] = {"torch": torch.set_rng_state, "python": random.setstate, "numpy": numpy.random.set_state}
    for name, value in (state or {}).items():
        setters[name](value)


def are_equal(a: State, b: State) -> bool:
    return a["torch"].equal(b["torch"]) and all(_with_lists(a[name]) == _with_lists(b[name]) for name in _SLOW_TO_COPY)


@contextlib.contextmanager
def kept(generators: dict[str, torch.Generator]) -> Iterator[None]:
    """What the block draws from these, and from the global ones, is put back."""
    state, own_states = global_state(), states_of(generators)
    try:
        yield
    finally:
        set_global_state(state)
        set_states(generators, own_states)


class FetchWatch:
    """Copies the global generators before each fetch, for a save that may follow it.

    Python's takes some 20 microseconds to copy and numpy's 80, and most fetches draw from neither. So these two are
    copied only once a fetch has been seen to draw from them, which is checked in the first few and then now and again.
    """

    _FIRST_CHECKED, _THEN_EVERY = 4, 256

    def __init__(self) -> None:
        self._fetches = 0
        self._drawn_from: list[str] = []
        self.is_checking = False

    def before_fetch(self) -> State:
        self._fetches += 1
        self.is_checking = self._fetches <= self._FIRST_CHECKED or not self._fetches % self._THEN_EVERY
        state = {"torch": torch.default_generator.get_state()}
        for name in _SLOW_TO_COPY if self.is_checking else self._drawn_from:
            state[name] = _SLOW_TO_COPY[name]()
        return state

    def check(self, before: State) -> None:
        self.is_checking = False
        for name in (_SLOW_TO_COPY.keys() & before.keys()) - set(self._drawn_from):
            if _with_lists(_SLOW_TO_COPY[name]()) != _with_lists(before[name]):
                self._drawn_from.append(name)


def is_prepared(loader: Any) -> bool:
    return isinstance(loader, DataLoaderShard | DataLoaderDispatcher)


def is_dispatcher(loader: Any) -> bool:
    return isinstance(loader, DataLoaderDispatcher)


def samplers(loader: Any) -> Iterator[Any]:
    """Outermost first, through whatever wraps them."""
    pending, seen = [getattr(loader, name, None) for name in ("batch_sampler", "sampler")], set()
    while pending:
        sampler = pending.pop(0)
        if sampler is not None and id(sampler) not in seen:
            seen.add(id(sampler))
            pending += [getattr(sampler, "__dict__", {}).get(name) for name in ("batch_sampler", "sampler")]
            yield sampler


def _dataset(loader: Any) -> Any:
    return loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset


def generators(loader: Any) -> dict[str, torch.Generator]:
    """By the class that holds each, since the wrappers in between depend on the number of ranks."""
    # accelerate itself takes `generator` for the shuffle of a sampler or a stream, but not of any other dataset.
    owners = [*samplers(loader), *[_dataset(loader)] * isinstance(_dataset(loader), IterableDataset)]
    found = {"loader": loader.generator}
    found |= {type(owner).__name__: getattr(owner, "__dict__", {}).get("generator") for owner in owners}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def states_of(generators: dict[str, torch.Generator]) -> dict[str, torch.Tensor]:
    return {name: generator.get_state() for name, generator in generators.items()}


def set_states(generators: dict[str, torch.Generator], states: dict[str, torch.Tensor]) -> None:
    for name in generators.keys() & states.keys():
        generators[name].set_state(states[name])


def seedable_sampler(loader: Any) -> Any:
    return next((sampler for sampler in samplers(loader) if isinstance(sampler, SeedableRandomSampler)), None)


def order_can_vary(loader: Any) -> bool:
    dataset = _dataset(loader)
    shuffles = any(hasattr(sampler, "set_epoch") or hasattr(sampler, "generator") for sampler in samplers(loader))
    return shuffles or isinstance(dataset, IterableDataset) or hasattr(type(dataset), "set_epoch")


def shard_count(loader: Any) -> int:
    """Into how many parts accelerate splits what a prepared loader's sampler yields."""
    return next((each.num_processes for each in samplers(loader) if isinstance(each, BatchSamplerShard)), 1)


def batch_sampler(loader: Any) -> Any:
    """The outermost that has a size."""
    return next((each for each in samplers(loader) if type(getattr(each, "batch_size", None)) is int), None)


def global_batch(loader: Any) -> int | None:
    """How many examples all ranks together take from a prepared loader at a time."""
    if (sampler := batch_sampler(loader)) is None:
        return None
    if isinstance(sampler, BatchSamplerShard):
        return sampler.batch_size * (1 if sampler.split_batches else sampler.num_processes)
    is_split = is_dispatcher(loader) and loader.split_batches
    return sampler.batch_size * (1 if is_split else PartialState().num_processes)
