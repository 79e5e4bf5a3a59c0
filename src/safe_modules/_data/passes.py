"""Follows a loader that accelerate prepared through its passes, and repeats the one that a checkpoint interrupted."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._data import randomness as randomness

_PROGRESS, _SKIP = "_safe_modules_progress", "_safe_modules_skip"


@dataclasses.dataclass
class Pass:
    """An unfinished pass, and what decided its order when it began."""

    epoch: int
    generators: dict[str, Any]
    random_at_start: dict[str, Any] | None
    random_at_last_batch: dict[str, Any] | None = None
    batches: int = 0

    is_on_last_batch: bool = False
    was_left: bool = False
    """After either of these two, only skipping into the pass says that it is to be resumed."""


@dataclasses.dataclass
class Progress:
    passes: int = 0
    current: Pass | None = None

    restored_epoch: int | None = None
    """Set by a load until the next pass begins, to tell whether the program has chosen another epoch since."""

    was_restored: bool = False


@dataclasses.dataclass
class _Skip:
    origin: Any
    batches: int
    epoch: int


def is_prepared(loader: Any) -> bool:
    return "iteration" in getattr(loader, "__dict__", {})


def _origin(loader: Any) -> Any:
    return vars(loader)[_SKIP].origin if _SKIP in vars(loader) else loader


def progress_of(loader: Any) -> Progress:
    return vars(_origin(loader)).setdefault(_PROGRESS, Progress())


def link(copy: Any, loader: Any, batches: int) -> None:
    """Make the result of `skip_first_batches` run the loader's own pass."""
    earlier = vars(loader)[_SKIP].batches if _SKIP in vars(loader) else 0
    copy.iteration = loader.iteration
    vars(copy)[_SKIP] = _Skip(_origin(loader), earlier + batches, loader.iteration)


def _pass_to_repeat(progress: Progress, epoch: int, skipped: int) -> Pass | None:
    saved, restored_epoch = progress.current, progress.restored_epoch
    if saved is None or restored_epoch is None:
        return None
    if epoch != restored_epoch:
        return saved if epoch == saved.epoch else None
    return saved if skipped or not (saved.is_on_last_batch or saved.was_left) else None


def follow(loader: Any, iterate: Callable[[Any], Iterator[Any]]) -> Iterator[Any]:
    """Yield what `iterate(loader)` does, which is accelerate's own pass."""
    origin, progress, skip = _origin(loader), progress_of(loader), vars(loader).get(_SKIP)
    skipped = skip.batches if skip else 0
    if skip and loader.iteration == skip.epoch:  # Otherwise the program has set the copy's epoch itself.
        loader.iteration = origin.iteration
    repeated = _pass_to_repeat(progress, loader.iteration, skipped)
    progress.restored_epoch = None
    if repeated is not None:
        loader.iteration = repeated.epoch
        progress.passes -= 1
    if progress.was_restored and progress.passes:
        _start_persistent_workers(loader)
    if skip:
        origin.set_epoch(loader.iteration)  # The copy's own call does not reach a sampler behind its extra wrapper.
    if repeated is None:
        current = Pass(loader.iteration, randomness.generator_states(origin), randomness.global_state())
        batches = iterate(loader)
    else:
        current = dataclasses.replace(repeated, is_on_last_batch=False, was_left=False)
        randomness.set_generator_states(origin, repeated.generators)
        batches = _repeat(loader, iterate, repeated, skipped)
    current.batches = skipped
    progress.current, progress.passes = current, progress.passes + 1
    try:
        before = randomness.global_state()
        for batch in batches:
            current.batches += 1
            current.random_at_last_batch, current.is_on_last_batch = before, loader.end_of_dataloader
            yield batch
            before = randomness.global_state()
    finally:
        current.was_left = True
    if progress.current is current:
        progress.current = None
    if skip:
        origin.iteration = skip.epoch = loader.iteration = current.epoch + 1


def _repeat(loader: Any, iterate: Callable[[Any], Iterator[Any]], saved: Pass, skipped: int) -> Iterator[Any]:
    """The global generators are wound back for what the first run had drawn before the save, and only for that.

    The loader reads one batch ahead. So the first batch to train on was read while the one before it was handed
    out, and gets the same random augmentation only if that is done again.
    """
    now: dict[str, Any] | None = randomness.global_state()
    randomness.set_global_state(saved.random_at_start)
    try:
        with _skipping_less(loader, skipped) as to_discard:
            batches = iterate(loader)
            first = [] if skipped else list(itertools.islice(batches, 1))
            for remaining in range(to_discard, 0, -1):
                if remaining == 1 and skipped == saved.batches and skipped > 1:
                    randomness.set_global_state(saved.random_at_last_batch)
                next(batches, None)
            randomness.set_global_state(now)
            now = None
            yield from itertools.chain(first, batches)
    finally:
        randomness.set_global_state(now)


@contextlib.contextmanager
def _skipping_less(loader: Any, skipped: int) -> Iterator[int]:
    """Yields how many of the skipped batches the loader will now hand out after all."""
    owners = (loader, *randomness.sources(loader))
    owner = next((owner for owner in owners if getattr(owner, "__dict__", {}).get("skip_batches")), None)
    if owner is None:
        yield 0
        return
    planned = owner.skip_batches
    # A dispatcher counts every rank's batches in its sampler, and pads the last batch from the first that it saw.
    is_dispatcher = owner is not loader and hasattr(loader, "slice_fn")
    count = skipped if is_dispatcher else min(planned, 2)
    owner.skip_batches = 0 if is_dispatcher else planned - count
    try:
        yield count
    finally:
        owner.skip_batches = planned


def _start_persistent_workers(loader: Any) -> None:
    """Starting them draws a seed, which the first run did in its first pass only."""
    base = loader.base_dataloader
    if base.persistent_workers and base._iterator is None and not loader.use_stateful_dataloader:
        state, generators = randomness.global_state(), randomness.generator_states(loader)
        iter(base)
        randomness.set_global_state(state)
        randomness.set_generator_states(loader, generators)
