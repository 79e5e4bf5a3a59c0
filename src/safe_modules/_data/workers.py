"""Finds out whether a loader's workers draw random numbers. Only then must a resume read the skipped batches again."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy
import torch
from torch.utils.data import DataLoader, IterableDataset

from safe_modules._data import randomness

_EXAMPLES = 16


def workers_draw(loader: Any) -> bool:
    """Reads a few examples twice, in a worker of its own. A stream is never tried, since reading may use it up."""
    base = loader.base_dataloader
    if not base.num_workers or isinstance(base.dataset, IterableDataset):
        return False
    try:
        size, length = getattr(randomness.batch_sampler(loader), "batch_size", None) or 1, len(base.dataset)
        keys = [key * length // max(size, _EXAMPLES) for key in range(max(size, _EXAMPLES))]
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        readings = DataLoader(
            base.dataset,
            batch_sampler=[batch for batch in batches for _ in range(2)],
            num_workers=1,
            collate_fn=_Trial(base.collate_fn),
            worker_init_fn=base.worker_init_fn,
            multiprocessing_context=base.multiprocessing_context,
            timeout=base.timeout,
            generator=torch.Generator(),
        )
        return any(list(readings))
    except Exception:  # Its keys may not be numbers. Reading the batches again is right in either case.
        return True


class _Trial:
    """Runs in the worker."""

    def __init__(self, collate: Any) -> None:
        self._collate = collate
        self._first: tuple[Any, randomness.State] | None = None

    def __call__(self, examples: Any) -> bool:
        """Whether a second reading gives another batch than the first, or leaves the generators elsewhere."""
        batch, state = self._collate(examples), randomness.global_state()
        first, self._first = self._first, None if self._first else (batch, state)
        return first is not None and not (_are_equal(first[0], batch) and randomness.are_equal(first[1], state))


def _are_equal(a: Any, b: Any) -> bool:
    """Objects of other kinds count as equal."""
    if isinstance(a, torch.Tensor | numpy.ndarray):
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    if isinstance(a, Mapping):
        return _are_equal(list(a.values()), list(b.values()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return a == b or a != a if isinstance(a, str | bytes | int | float) else True
