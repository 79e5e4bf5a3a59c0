"""Finds the parts of a loader that accelerate has prepared, and tells whether it is the one in a checkpoint."""

from __future__ import annotations

import contextlib
import os
import re
import sys
import zlib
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
from torch.utils.data import DistributedSampler, IterableDataset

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


def shares_of_its_own_sampler(loader: Any) -> int:
    """For a prepared loader that shards what a `DistributedSampler` has already: that one's replicas. Otherwise 1."""
    replicas = next((part.num_replicas for part in samplers(loader) if isinstance(part, DistributedSampler)), 1)
    return replicas if replicas > 1 and (shard_count(loader) > 1 or is_dispatcher(loader)) else 1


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


_FOLDERS = re.compile(r"(?<=')[^'/]*(/[^'/]*(?=/))*/")
"""Of the paths in a row. A job may stage its files in another place at each start."""


class Identity:
    """Of the loader that the script has built, before `prepare` shards it and adds generators of its own."""

    def __init__(self, loader: Any, data_seed: int | None) -> None:
        self.data_seed = data_seed
        self.kind = " ".join(type(each).__name__ for each in (loader.dataset, *samplers(loader)))
        self._content = _content(loader.dataset)
        self.generators = generators(loader)
        self._scripts_seeds: dict[tuple[str, int], int] = {}

    def _seeds(self) -> dict[str, int]:
        seeds = ((name, each.initial_seed()) for name, each in self.generators.items())
        return {name: self._scripts_seeds.get((name, seed), seed) for name, seed in seeds}

    @contextlib.contextmanager
    def keeping_seeds(self) -> Iterator[None]:
        """A seed that is set in the block is not the script's, as when accelerate copies rank 0's generator."""
        before = self._seeds()
        yield
        self._scripts_seeds = {(name, each.initial_seed()): before[name] for name, each in self.generators.items()}

    def describe(self, loader: Any) -> dict[str, Any]:
        """A new seed is the usual way round a bad stretch of data, so the script's own seeds are part of it."""
        sampler = seedable_sampler(loader)
        own = {name for name, each in self.generators.items() if not sampler or each is not sampler.generator}
        seeds = {f"seed of {name}": seed for name, seed in self._seeds().items() if name in own}
        data_seed = {"data_seed": self.data_seed} if sampler and self.data_seed is not None else {}
        return {"kind": self.kind, "content": self._content, "length": length_of(loader), **data_seed, **seeds}


def of_format_1(saved: dict[str, Any], rank: int) -> dict[str, Any]:
    """Other ranks' generators may hold rank 0's seed rather than their own."""
    seeds = {f"seed of {name}": seed_of(state) for name, state in saved["generators"].items() if not rank}
    return {"length": saved["length"], **({"data_seed": saved["seed"]} if saved["seed"] is not None else {}), **seeds}


def seed_of(state: torch.Tensor) -> int:
    return torch.Generator().set_state(state).initial_seed()


def differences(saved: dict[str, Any], present: dict[str, Any]) -> set[str]:
    return {name for name in saved.keys() & present.keys() if saved[name] != present[name]}


def length_of(loader: Any) -> int | None:
    if is_stream(loader):
        return None  # A rank's share of one depends on the number of ranks.
    try:
        return len(loader.dataset)
    except Exception:  # A dataset whose sampler supplies its keys needs none, and says so in any way that it likes.
        return None


def _content(dataset: Any) -> int | None:
    """A checksum of a little of the data, where that can be had without running the script's code."""
    datasets, sample = sys.modules.get("datasets"), None
    if type(dataset) is range:
        sample = repr(dataset)
    elif type(dataset) is getattr(datasets, "Dataset", None):
        sample = _FOLDERS.sub("", repr([each.to_pylist() for each in _first_row(dataset)]))
    elif type(dataset) is getattr(datasets, "IterableDataset", None):
        sample = repr(_sources(vars(dataset).get("_ex_iterable")))
    return sample and zlib.crc32(sample.encode())  # type: ignore[return-value]


def _first_row(table: Any) -> list[Any]:
    """As it is stored, in a list that is empty if the table is."""
    indices = vars(table).get("_indices")
    return [table.data.slice(indices.column(0)[0].as_py() if indices else 0, 1)] if len(table) else []


def _sources(stage: Any) -> list[Any]:
    """The names of a stream's files, or the lengths and first rows of its tables, in any order of shards."""
    parts = getattr(stage, "__dict__", {})
    shards = (shard for each in parts.get("kwargs", {}).values() if type(each) is list for shard in each)
    found = [os.path.basename(each) if isinstance(each, str) else _content(each) for each in shards]
    inner = parts.get("ex_iterables") or [parts[name] for name in parts.keys() & {"ex_iterable"}]
    return sorted([*found, *(source for each in inner for source in _sources(each))], key=repr)
