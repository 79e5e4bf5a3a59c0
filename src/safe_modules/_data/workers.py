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
    trial = _Trial(base.collate_fn, base.worker_init_fn)
    try:
        size, length = getattr(randomness.batch_sampler(loader), "batch_size", None) or 1, len(base.dataset)
        keys = [key * length // max(size, _EXAMPLES) for key in range(max(size, _EXAMPLES))]
        batches = [keys[start : start + size] for start in range(0, len(keys), size)]
        readings = DataLoader(
            base.dataset,
            batch_sampler=[batch for batch in batches for _ in range(2)],
            num_workers=1,
            collate_fn=trial.collate,
            worker_init_fn=trial.start,
            multiprocessing_context=base.multiprocessing_context,
            timeout=base.timeout,
            generator=torch.Generator(),
        )
        return any(list(readings))
    except Exception:  # Its keys may not be numbers. Reading the batches again is right in either case.
        return True


class _Trial:
    """Runs in the worker."""

    def __init__(self, collate: Any, start: Any) -> None:
        self._collate, self._start = collate, start
        self._first_reading: list[Any] = []

    def start(self, worker: int) -> None:
        if self._start is not None:
            self._start(worker)
        self._state = randomness.global_state()

    def collate(self, examples: Any) -> bool:
        """A generator of the dataset's own shows in a second reading that differs from the first."""
        batch = self._collate(examples)
        differs = bool(self._first_reading) and not _are_equal(self._first_reading[0], batch)
        self._first_reading = [] if self._first_reading else [batch]
        return differs or not randomness.are_equal(self._state, randomness.global_state())


def _are_equal(a: Any, b: Any) -> bool:
    """Objects of other kinds count as equal."""
    if isinstance(a, torch.Tensor | numpy.ndarray):
        return a.shape == b.shape and bool(((a == b) | (a != a)).all())
    if isinstance(a, Mapping):
        return _are_equal(list(a.values()), list(b.values()))
    if isinstance(a, list | tuple):
        return len(a) == len(b) and all(map(_are_equal, a, b))
    return a == b or a != a if isinstance(a, str | bytes | int | float) else True
