"""Brings a loader back to the middle of a pass, with the random numbers that each of its next batches had.

The global generators are wound back for what the first run had drawn before the save, and only for that. A loader
reads one batch ahead, so that includes the first batch to train on.
"""

from __future__ import annotations

import contextlib
import itertools
import time
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from torch.utils.data import IterableDataset

from safe_modules._data import randomness
from safe_modules._data.workers import workers_draw
from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import shadowed

if TYPE_CHECKING:
    from safe_modules._data.passes import Pass

_SECONDS_BETWEEN_LINES = 20


def repeat(
    loader: Any,
    iterate: Callable[[Any], Iterator[Any]],
    saved: Pass,
    skipped: int,
    is_first_pass: bool,
    report: Reporter,
) -> Iterator[Any]:
    now = randomness.global_state()
    with contextlib.ExitStack() as skipping:
        skipping.callback(randomness.set_global_state, now)
        if skipped:
            to_discard = skipping.enter_context(_skipping_less(loader, skipped, report))
            randomness.set_global_state(saved.random_at_start)
            _discard(batches := iterate(loader), to_discard, saved if skipped == saved.batches > 1 else None, report)
            randomness.set_global_state(now)
            first = list(itertools.islice(batches, 1))
        else:
            first, batches = _resume_by_itself(loader, iterate, saved, is_first_pass, now, report)
        after = randomness.global_state()
    randomness.set_global_state(after)
    if skipped and not randomness.are_equal(now, after):
        report.repaired("gave the resumed epoch's batches the random numbers that they would have had")
    yield from itertools.chain(first, batches)


def _discard(batches: Iterator[Any], count: int, saved: Pass | None, report: Reporter) -> None:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    for done in range(count):
        if done == count - 1 and saved is not None:
            randomness.set_global_state(saved.random_at_last_batch)
        next(batches, None)
        if time.monotonic() > next_line:
            report.tell(f"reading this epoch's first batches again, to resume it exactly: {done + 1} of {count}.")
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES


@contextlib.contextmanager
def _skipping_less(loader: Any, skipped: int, report: Reporter) -> Iterator[int]:
    """Yields how many of the skipped batches the loader will now hand out after all."""
    owners = (loader, *randomness.samplers(loader))
    owner = next((owner for owner in owners if getattr(owner, "__dict__", {}).get("skip_batches")), None)
    if owner is None:
        yield 0
        return
    planned = count = owner.skip_batches  # A stream is read from its start in any case.
    if owner is not loader:
        if workers_draw(loader):
            report.repaired(
                f"read {skipped} batches again, so that the workers' random numbers go on as they would have"
            )
        elif not randomness.is_dispatcher(loader):  # That pads the last batch from the first that it saw.
            count = min(planned, 2)
    owner.skip_batches = planned - count
    try:
        yield min(count, skipped) if owner is not loader else count  # A dispatcher's sampler counts all ranks' batches.
    finally:
        owner.skip_batches = planned


def _resume_by_itself(
    loader: Any, iterate: Callable[[Any], Iterator[Any]], saved: Pass, is_first_pass: bool, now: Any, report: Reporter
) -> tuple[list[Any], Iterator[Any]]:
    """For a stateful loader. Returns its first batch, and the others."""
    if is_first_pass:  # accelerate made this pass's iterator when it prepared the loader.
        if loader.num_workers and not isinstance(loader.dataset, IterableDataset) and randomness.order_can_vary(loader):
            report.warn(
                "a stateful loader with workers draws its first shuffle when it is prepared, which no checkpoint "
                "holds. This epoch may repeat and miss examples: resume with skip_first_batches instead."
            )
        randomness.set_global_state(saved.random_at_start)
        start_stateful_loader(loader, randomness.generators(loader))
    randomness.set_global_state(saved.random_at_start)
    states = [saved.random_at_last_batch, now]
    with _before_the_first_reads(loader, lambda: randomness.set_global_state(states.pop(0))):
        first = list(itertools.islice(batches := iterate(loader), 1))
    if states:
        randomness.set_global_state(now)
    return first, batches


def noting_the_read_ahead(loader: Any, batches: Iterator[Any], state: dict[str, Any]) -> Iterator[Any]:
    """A stateful loader never reads its first batch again, so `state` becomes that from before it read the second."""
    if loader.use_stateful_dataloader:
        with _before_the_first_reads(loader, lambda: state.update(randomness.global_state())):
            first = list(itertools.islice(batches, 1))
        yield from first
    yield from batches


@contextlib.contextmanager
def _before_the_first_reads(loader: Any, listener: Callable[[], None]) -> Iterator[None]:
    """Calls it before this process reads the examples of the first batch that it hands out, and of the second."""
    base, start, reads = loader.base_dataloader, loader.base_dataloader.__iter__, itertools.count()
    is_dealt = randomness.is_dispatcher(loader) and not loader.split_batches
    reads_per_batch = loader.state.num_processes if is_dealt else 1

    def watch() -> Any:
        iterator = start()
        read = iterator._dataset_fetcher.fetch

        def fetch(indices: Any) -> Any:
            if next(reads) in (0, reads_per_batch):
                listener()
            return read(indices)

        watching.enter_context(shadowed(iterator._dataset_fetcher, "fetch", fetch))
        return iterator

    with contextlib.ExitStack() as watching:
        if not base.num_workers:
            watching.enter_context(shadowed(base, "__iter__", watch))
        yield


def start_stateful_loader(loader: Any, generators: dict[str, Any]) -> None:
    """Taking up its loaded state makes an iterator, and so draws a seed, which the first run did not draw here."""
    if loader.use_stateful_dataloader:
        with randomness.kept(generators):
            loader.base_dataloader.state_dict()


def start_persistent_workers(loader: Any, generators: dict[str, Any], report: Reporter) -> None:
    """Starting them draws a seed, which the first run did in its first pass only."""
    base = loader.base_dataloader
    if base.persistent_workers and base._iterator is None and not loader.use_stateful_dataloader:
        if workers_draw(loader):
            report.warn(
                "persistent workers carry their random numbers from epoch to epoch, so a resume draws others. "
                "For an exact resume, turn persistent workers off."
            )
        with randomness.kept(generators):
            iter(base)
