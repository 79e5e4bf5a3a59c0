"""The sources of randomness that decide what a data loader yields."""

from __future__ import annotations

import random
import sys
from collections.abc import Iterator
from typing import Any

import torch


def global_state() -> dict[str, Any]:
    state = {"torch": torch.get_rng_state(), "python": random.getstate()}
    if (numpy := sys.modules.get("numpy")) is not None:
        state["numpy"] = numpy.random.get_state()
    return state


def storable(state: dict[str, Any] | None) -> dict[str, Any] | None:
    """Without numpy's arrays, which `weights_only` refuses."""
    if state is None or not isinstance(state.get("numpy"), tuple):
        return state and {name: value for name, value in state.items() if name != "numpy"}
    kind, keys, *rest = state["numpy"]
    return {**state, "numpy": (kind, list(map(int, keys)), *rest)}


def set_global_state(state: dict[str, Any] | None) -> None:
    if state is not None:
        torch.set_rng_state(state["torch"])
        random.setstate(state["python"])
        if "numpy" in state and (numpy := sys.modules.get("numpy")) is not None:
            numpy.random.set_state(state["numpy"])


def sources(loader: Any) -> Iterator[Any]:
    """A loader's samplers and datasets, outermost first, through whatever wraps them."""
    pending, seen = [loader], set()
    while pending:
        owner = pending.pop(0)
        for name in ("batch_sampler", "sampler", "dataset"):
            part = getattr(owner, name, None) if owner is loader else getattr(owner, "__dict__", {}).get(name)
            if part is not None and id(part) not in seen:
                seen.add(id(part))
                pending.append(part)
                yield part


def _generators(loader: Any) -> dict[str, torch.Generator]:
    """By the class that holds each, since the wrappers in between depend on the number of ranks."""
    found = {"loader": getattr(loader, "generator", None)}
    found |= {type(part).__name__: getattr(part, "__dict__", {}).get("generator") for part in sources(loader)}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def generator_states(loader: Any) -> dict[str, torch.Tensor]:
    return {name: generator.get_state() for name, generator in _generators(loader).items()}


def set_generator_states(loader: Any, states: dict[str, torch.Tensor]) -> None:
    for name, generator in _generators(loader).items():
        if name in states:
            generator.set_state(states[name])


def seedable_sampler(loader: Any) -> Any:
    return next((part for part in sources(loader) if "initial_seed" in getattr(part, "__dict__", {})), None)


def order_can_vary(loader: Any) -> bool:
    return any(
        hasattr(part, "set_epoch") or hasattr(part, "generator") or isinstance(part, torch.utils.data.IterableDataset)
        for part in sources(loader)
    )


def shard_count(loader: Any) -> int:
    """Into how many parts accelerate splits what a prepared loader's sampler yields."""
    return next((part.num_processes for part in sources(loader) if type(part).__name__ == "BatchSamplerShard"), 1)
