"""Reads and sets the states of torch's, Python's and numpy's generators."""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable, Iterator
from typing import Any

import numpy
import torch

State = dict[str, Any]
"""By the name of each generator."""

GLOBAL: dict[str, Any] = {"torch": torch.default_generator, "python": random, "numpy": numpy.random}
_SLOW_TO_COPY = ("python", "numpy")


def states_of(generators: dict[str, Any]) -> State:
    return {name: _accessors(generator)[0]() for name, generator in generators.items()}


def set_states(generators: dict[str, Any], states: State | None) -> None:
    for name in generators.keys() & (states or {}).keys():
        _accessors(generators[name])[1]((states or {})[name])


def is_generator(value: Any) -> bool:
    """Not a device's, since a forked worker cannot call CUDA to read its state."""
    if issubclass(kind := type(value), torch.Generator):
        return value.device.type == "cpu"
    kinds = random.Random, numpy.random.Generator, numpy.random.RandomState
    return issubclass(kind, kinds) and not issubclass(kind, random.SystemRandom)


def _accessors(generator: Any) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    if isinstance(generator, torch.Generator):
        return generator.get_state, generator.set_state
    if isinstance(generator, numpy.random.Generator):
        return lambda: generator.bit_generator.state, lambda state: setattr(generator.bit_generator, "state", state)
    if generator is random or isinstance(generator, random.Random):
        return generator.getstate, generator.setstate
    return lambda: generator.get_state(legacy=False), generator.set_state  # The legacy form warns but for MT19937.


def global_state() -> State:
    return states_of(GLOBAL)


def set_global_state(state: State | None) -> None:
    set_states(GLOBAL, state)


def storable(value: Any) -> Any:
    """Without numpy's arrays, which `weights_only` refuses."""
    if isinstance(value, dict):
        return {key: storable(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, numpy.ndarray) else value


def are_equal(a: Any, b: Any) -> bool:
    if isinstance(a, dict) and isinstance(b, dict):
        return a.keys() == b.keys() and all(are_equal(a[key], b[key]) for key in a)
    if isinstance(a, torch.Tensor):
        return isinstance(b, torch.Tensor) and a.equal(b)
    return storable(a) == storable(b)


@contextlib.contextmanager
def kept(generators: dict[str, Any]) -> Iterator[None]:
    """What the block draws from these, and from the global ones, is put back."""
    states = states_of(GLOBAL | generators)
    try:
        yield
    finally:
        set_states(GLOBAL | generators, states)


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
            state[name] = _accessors(GLOBAL[name])[0]()
        return state

    def check(self, before: State) -> None:
        self.is_checking = False
        for name in before.keys() - {"torch", *self._drawn_from}:
            if not are_equal(_accessors(GLOBAL[name])[0](), before[name]):
                self._drawn_from.append(name)
