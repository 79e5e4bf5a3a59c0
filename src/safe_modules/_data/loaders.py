"""Finds the parts of a loader that accelerate has prepared.

A dataset is the user's own object, whatever its attributes are called. So parts are recognised by their classes.
"""

from __future__ import annotations

from collections.abc import Iterator
from types import FunctionType
from typing import Any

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

_SHUFFLES = {"shuffle", "permutation", "randperm"}
_NEW_GENERATORS = {"Random", "RandomState", "default_rng", "Generator"}


def is_prepared(loader: Any) -> bool:
    return isinstance(loader, DataLoaderShard | DataLoaderDispatcher)


def is_dispatcher(loader: Any) -> bool:
    return isinstance(loader, DataLoaderDispatcher)


def is_stream(loader: Any) -> bool:
    return isinstance(loader.dataset, IterableDataset)


def reads_per_batch(loader: Any) -> int:
    """A dispatcher reads a batch for each rank."""
    is_dealt = is_dispatcher(loader) and not (loader.split_batches or loader.submesh_tp)
    return loader.state.num_processes if is_dealt else 1


def samplers(loader: Any) -> Iterator[Any]:
    """Outermost first, through whatever wraps them."""
    pending, seen = [getattr(loader, name, None) for name in ("batch_sampler", "sampler")], set()
    while pending:
        sampler = pending.pop(0)
        if sampler is not None and id(sampler) not in seen:
            seen.add(id(sampler))
            pending += [getattr(sampler, "__dict__", {}).get(name) for name in ("batch_sampler", "sampler")]
            yield sampler


def dataset_of(loader: Any) -> Any:
    return loader.dataset.dataset if isinstance(loader.dataset, IterableDatasetShard) else loader.dataset


def generators(loader: Any) -> dict[str, torch.Generator]:
    """By the class that holds each, since the wrappers in between depend on the number of ranks."""
    # accelerate itself takes `generator` for the shuffle of a sampler or a stream, but not of any other dataset.
    owners = [*samplers(loader), *[dataset_of(loader)] * is_stream(loader)]
    found = {"loader": loader.generator}
    found |= {type(owner).__name__: getattr(owner, "__dict__", {}).get("generator") for owner in owners}
    return {name: value for name, value in found.items() if isinstance(value, torch.Generator)}


def seedable_sampler(loader: Any) -> Any:
    return next((sampler for sampler in samplers(loader) if isinstance(sampler, SeedableRandomSampler)), None)


def has_sampler_with_epochs(loader: Any) -> bool:
    return any(hasattr(sampler, "set_epoch") for sampler in samplers(loader))


def keeps_its_own_place(loader: Any) -> bool:
    """`datasets` gives every stream a `load_state_dict`, so that one says nothing about the script."""
    kinds = map(type, (dataset_of(loader), *samplers(loader)))
    return any(hasattr(kind, "load_state_dict") and not kind.__module__.startswith("datasets.") for kind in kinds)


def shuffles_with_a_shared_generator(loader: Any) -> bool:
    """Such a stream may shuffle as it begins and draw for each example too, which no state tells apart."""
    kinds = (kind for kind in type(dataset_of(loader)).__mro__ if not kind.__module__.startswith("datasets."))
    methods = (each for kind in kinds for each in vars(kind).values() if isinstance(each, FunctionType))
    names = (set(each.__code__.co_names) for each in methods if each.__name__ != "__init__")
    return any(each & _SHUFFLES and not each & _NEW_GENERATORS for each in names)


def order_can_vary(loader: Any) -> bool:
    shuffles = any(hasattr(sampler, "set_epoch") or hasattr(sampler, "generator") for sampler in samplers(loader))
    return shuffles or is_stream(loader) or hasattr(type(loader.dataset), "set_epoch")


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
