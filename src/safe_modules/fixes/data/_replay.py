"""Starts a loader's pass, or brings it back to the middle of one, with the random numbers that its batches had.

The global generators are wound back for what the first run had drawn before the save, and only for that. A loader
reads one batch ahead, so that includes the first batch to train on.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate.data_loader import SkipBatchSampler

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import Slot, shadowed
from safe_modules.fixes.data import _loaders, _randomness, _workers

_SECONDS_BETWEEN_LINES = 20
_BATCHES_READ_AGAIN = 2
_TURNS_OF_A_TRIAL = 4

logs: Slot[_workers.Log] = Slot("workers")
"""For one of torch's loaders, that of its latest workers."""


@dataclasses.dataclass
class Pass:
    """An unfinished pass, and what decided its order when it began."""

    epoch: int
    generators: _randomness.State
    random_at_start: _randomness.State | None
    random_at_last_batch: _randomness.State | None = None
    batches: int = 0
    is_on_last_batch: bool = False
    was_left: bool = False

    workers: dict[str, Any] | None = None
    """In a saved pass, their states `at_start`, and their `states` after so many `batches`. Format 1 has none."""


def describe_workers(loader: Any, log: _workers.Log, batches: int) -> dict[str, Any]:
    if not loader.use_stateful_dataloader:
        batches = 0 if _loaders.is_stream(loader) else _place_to_read_from(loader, batches)
    elif _loaders.is_stream(loader) and not hasattr(loader.dataset, "state_dict"):
        batches = 0  # The loader reads such a stream again from its start.
    states = log.after(batches * _loaders.reads_per_batch(loader)) if batches else log.at_start
    if _loaders.is_stream(loader):
        states = log.at_start if _loaders.shuffles_with_a_shared_generator(loader) else log.but_for_first_draws(states)
    return {"at_start": log.at_start, "batches": batches, "states": states}


def _place_to_read_from(loader: Any, batches: int) -> int:
    """A little before the next batch, where it is the first worker's turn."""
    turn = max(loader.num_workers, 1)
    return max(batches - _BATCHES_READ_AGAIN, 0) // turn * turn


def new_log(count: int, prefetch: int, reads_per_batch: int, at_start: _workers.States | None = None) -> _workers.Log:
    """Deep enough to reach from the batches that are prefetched back to the place to read from."""
    depth = prefetch + 2 + reads_per_batch * (count + _BATCHES_READ_AGAIN + 1) // count
    return _workers.Log(count, depth, at_start if at_start and len(at_start) == count else None)


@contextlib.contextmanager
def starting_workers(
    loader: Any, states: _workers.States | None, is_late: bool, jump: _workers.States | None = None
) -> Iterator[None]:
    """Around a pass's first fetch. New workers take on `states`, and after their first turn `jump`.

    They are late if they are persistent, and the first run had started them in an earlier pass.
    """
    base, reads = loader.base_dataloader, _loaders.reads_per_batch(loader)
    with contextlib.ExitStack() as stack:
        if base.num_workers and not has_workers(loader):
            log = logs.set(base, new_log(base.num_workers, base.prefetch_factor, reads, states))
            is_usable = jump is not None and len(jump) == base.num_workers
            sender = _workers.Sender(
                log, base.collate_fn, base.worker_init_fn, (reads, jump) if jump and is_usable else None
            )
            stack.enter_context(shadowed(base, "collate_fn", sender))
            stack.enter_context(shadowed(base, "worker_init_fn", sender.start))
            if is_late:  # Their seed is drawn from a copy of its generator.
                copy = torch.Generator().set_state((base.generator or torch.default_generator).get_state())
                stack.enter_context(shadowed(base, "generator", copy))
        elif base.num_workers and not _is_prefetching(base) and (used := logs.get(base)) is not None:
            put_index, calls = base._iterator._try_put_index, itertools.count()

            def put_first_index() -> None:
                if not next(calls):
                    used.begin_next_pass()
                put_index()

            stack.enter_context(shadowed(base._iterator, "_try_put_index", put_first_index))
        yield


def has_workers(loader: Any) -> bool:
    """Whether the next pass finds its workers running."""
    base = loader.base_dataloader
    return base._iterator is not None and (
        base.persistent_workers or (_is_prefetching(base) and not base._iterator._finished)
    )


def _is_prefetching(base: Any) -> bool:
    """A stateful loader makes the next pass's iterator when it is asked for its state."""
    return getattr(base, "_initial_iter_for_state_dict", False)


def start(loader: Any, batches: Iterator[Any], state: _randomness.State) -> list[Any]:
    """The first batch of a new pass, if it has one.

    A stateful loader never reads that again, so for one `state` becomes that from before it read the second.
    """
    with _before_the_first_reads(loader, lambda: state.update(_randomness.global_state())):
        return list(itertools.islice(batches, 1))


def skip_into(
    loader: Any,
    batches: Iterator[Any],
    saved: Pass,
    skipped: int,
    generators: dict[str, Any],
    is_late: bool,
    report: Reporter,
) -> list[Any]:
    """The first batch after the skipped ones, for a result of `skip_first_batches`."""
    base, now, known = loader.base_dataloader, _randomness.global_state(), saved.workers or {}
    at_the_save = _randomness.states_of(generators)
    _randomness.set_states(generators, saved.generators)
    if skipped > saved.batches and not _loaders.is_stream(loader):
        # No unbroken run does this, and the script may be stepping over an example that cannot be read.
        with _randomness.kept({}), starting_workers(loader, known.get("at_start"), is_late):
            _randomness.set_global_state(saved.random_at_start)
            return list(itertools.islice(batches, 1))
    turn, place = max(base.num_workers, 1), _place_to_read_from(loader, skipped)
    # A wrapper that prefetches makes the script skip a batch or two fewer than the loader had handed out.
    fits = len(known.get("states", ())) == turn and 0 <= skipped - known["batches"] <= 2 * turn + _BATCHES_READ_AGAIN
    place = known["batches"] if fits else place
    with contextlib.ExitStack() as stack:
        stack.callback(_randomness.set_global_state, now)
        stack.enter_context(
            starting_workers(loader, known.get("at_start"), is_late, known["states"] if fits and place else None)
        )
        _randomness.set_global_state(saved.random_at_start)
        if _loaders.is_stream(loader):
            stack.enter_context(shadowed(loader, "skip_batches", 0))
            count = skipped
        else:
            count = stack.enter_context(_reading_from(loader, batches, place, skipped, saved.workers is None))
        _discard(batches, count, saved.random_at_last_batch if skipped == saved.batches > 1 else None, report)
        _randomness.set_global_state(now)
        # Another loader, or the loop, may have drawn from them during the pass. Other workers read ahead differently.
        if skipped == saved.batches and len(known.get("states", ())) == base.num_workers:
            _randomness.set_states(generators, at_the_save)
        first, after = list(itertools.islice(batches, 1)), _randomness.global_state()
    _randomness.set_global_state(after)
    if not _randomness.are_equal(now, after) or ((log := logs.get(base)) is not None and log.show_draws()):
        report.repaired("gave the resumed epoch's batches the random numbers that they would have had")
    return first


class _Shortcut(SkipBatchSampler):
    """Leaves out the reads from number `head` up to `skip_batches`. Both may change while it is iterated."""

    head = 0

    def __iter__(self) -> Iterator[Any]:
        return (each for number, each in enumerate(self.batch_sampler) if not self.head <= number < self.skip_batches)


@contextlib.contextmanager
def _reading_from(loader: Any, batches: Iterator[Any], place: int, skipped: int, is_format_1: bool) -> Iterator[int]:
    """Makes the loader go on at batch `place`, and yields how many of the skipped batches it has yet to hand out.

    Each worker first reads one batch of the pass's start, since generators may be created at their first use, and a
    dispatcher pads its last batch from the first.
    """
    base, reads = loader.base_dataloader, _loaders.reads_per_batch(loader)
    name = "batch_sampler" if base.batch_sampler is not None else "sampler"
    if not isinstance(source := getattr(base, name), SkipBatchSampler):
        yield 0
        return
    while isinstance(source, SkipBatchSampler):
        source = source.batch_sampler
    shortcut, head, done = _Shortcut(source), base.num_workers or int(_loaders.is_dispatcher(loader)), 0
    with shadowed(base, name, shortcut):
        if is_format_1 and base.num_workers:
            # It lacks the workers' states, which only reading every batch again brings back. A trial shows whether they
            # draw, but to one rank alone if that dispatches.
            head *= _TURNS_OF_A_TRIAL + base.prefetch_factor + 2
            if place > head and not _loaders.is_dispatcher(loader):
                done = sum(1 for _ in itertools.islice(batches, _TURNS_OF_A_TRIAL * base.num_workers))
            if not done or (log := logs.get(base)) is None or log.show_draws():
                place = 0
        shortcut.head, shortcut.skip_batches = head * reads, place * reads
        yield skipped - max(place - head, 0) - done
    shortcut.head, shortcut.skip_batches = 0, skipped * reads  # Persistent workers' iterator keeps it.


def _discard(batches: Iterator[Any], count: int, before_last: _randomness.State | None, report: Reporter) -> None:
    next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
    for done in range(count):
        if done == count - 1:
            _randomness.set_global_state(before_last)
        next(batches, None)
        if time.monotonic() > next_line:
            report.tell(f"reading this epoch's first batches again, to resume it exactly: {done + 1} of {count}.")
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES


def resume_stateful(
    loader: Any, batches: Iterator[Any], saved: Pass, is_first_pass: bool, first_sampler: Any
) -> list[Any]:
    """The next batch of a stateful loader, which finds its own place."""
    base, now = loader.base_dataloader, _randomness.global_state()
    _randomness.set_global_state(saved.random_at_start)
    states = [saved.random_at_last_batch, now]
    with contextlib.ExitStack() as stack:
        is_late = base.persistent_workers and not is_first_pass
        stack.enter_context(starting_workers(loader, (saved.workers or {}).get("states"), is_late))
        if is_first_pass and base.num_workers:
            # `prepare` had started this pass, before it put a seedable sampler in and made the ranks' generators equal.
            with contextlib.ExitStack() as as_prepared:
                for owner in _loaders.samplers(loader) if first_sampler is not None else ():
                    if "sampler" in getattr(owner, "__dict__", {}):
                        as_prepared.enter_context(shadowed(owner, "sampler", first_sampler))
                _randomness.set_states(_loaders.generators(loader), saved.generators)
                base.state_dict()
        elif is_first_pass:
            take_up_state(loader)
        stack.enter_context(_before_the_first_reads(loader, lambda: _randomness.set_global_state(states.pop(0))))
        first = list(itertools.islice(batches, 1))
    if states:
        _randomness.set_global_state(now)
    return first


def take_up_state(loader: Any) -> None:
    """That makes a stateful loader's iterator, and so draws a seed, which the first run did not draw here."""
    with _randomness.kept(_loaders.generators(loader)):
        loader.base_dataloader.state_dict()
    stream = getattr(sys.modules.get("datasets"), "IterableDataset", ())
    if isinstance(loader.dataset, stream) and loader.base_dataloader._iterator._finished:
        # Its workers ignore a state from another epoch, so persistent ones may be reading, and drawing, for nothing.
        loader.base_dataloader.load_state_dict({})


@contextlib.contextmanager
def _before_the_first_reads(loader: Any, listener: Callable[[], None]) -> Iterator[None]:
    """Calls it before a stateful loader with no workers reads the first batch that it hands out, and the second."""
    base, begin, reads = loader.base_dataloader, loader.base_dataloader.__iter__, itertools.count()

    def watch() -> Any:
        iterator = begin()
        read = iterator._dataset_fetcher.fetch

        def fetch(indices: Any) -> Any:
            if next(reads) in (0, _loaders.reads_per_batch(loader)):
                listener()
            return read(indices)

        watching.enter_context(shadowed(iterator._dataset_fetcher, "fetch", fetch))
        return iterator

    with contextlib.ExitStack() as watching:
        if loader.use_stateful_dataloader and not base.num_workers:
            watching.enter_context(shadowed(base, "__iter__", watch))
        yield
