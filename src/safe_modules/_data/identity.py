"""Tells whether a loader is the one that a checkpoint's record is about.

The evidence has to be the same on every rank and machine, or some ranks would restore their shuffle and others not.
That rules out a `datasets` fingerprint, which depends on the paths and times of the cache's files.
"""

from __future__ import annotations

import contextlib
import os
import re
import sys
import zlib
from collections.abc import Iterator
from typing import Any

import torch

from safe_modules._data import loaders

_FOLDERS = re.compile(r"(?<=')[^'/]*(/[^'/]*(?=/))*/")
"""Of the paths in a row. A job may stage its files in another place at each start."""


class Identity:
    """Of the loader that the script has built, before `prepare` shards it and adds generators of its own."""

    def __init__(self, loader: Any, data_seed: int | None) -> None:
        self.data_seed = data_seed
        self.kind = " ".join(type(each).__name__ for each in (loader.dataset, *loaders.samplers(loader)))
        self._content = _content(loader.dataset)
        self.generators = loaders.generators(loader)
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
        sampler = loaders.seedable_sampler(loader)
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
    if loaders.is_stream(loader):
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
