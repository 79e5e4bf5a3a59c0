"""Runs a prepared loader's passes, and notes from what the loop does in them whether a loaded place is wanted."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from accelerate import PartialState
from torch.utils.data import RandomSampler

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.data import _loaders, _places, _randomness, _replay, _workers
from safe_modules.fixes.data._places import Progress, Record, origin_of, progress_of
from safe_modules.fixes.data._replay import Pass

_DEEPEST_PREFETCH, _LOADERS_IN_ONE_LOOP = 16, 4
_lately_finished: collections.deque[Progress] = collections.deque()
"""Only these keep their finished pass, since accelerate keeps every loader alive."""


def prepare(build: Callable[[], Any], loader: Any, data_seed: int | None) -> Any:
    """`build` prepares the script's `loader`."""
    known, prepared = _loaders.Identity(loader, data_seed), build()
    if _loaders.is_prepared(prepared):
        progress = progress_of(prepared)
        progress.scripts_seed = _places.scripts_seed
        progress.identity, progress.at_rest = known, _randomness.states_of(_loaders.generators(prepared))
    return prepared


def build_stateful(build: Callable[..., None], loader: Any, options: dict[str, Any]) -> None:
    """For one with workers, which start, and are given their first indices, while it is built."""
    parts = types.SimpleNamespace(**{"dataset": None, "generator": None} | options)
    begun = Pass(0, _randomness.states_of(_loaders.generators(parts)), _randomness.global_state())
    reads = PartialState().num_processes if _loaders.is_dispatcher(loader) else 1
    log = _replay.new_log(options["num_workers"], options.get("prefetch_factor") or 2, reads)
    own = {name: options.get(name) for name in ("collate_fn", "worker_init_fn")}
    sender = _workers.Sender(log, *own.values())
    build(**options | {"collate_fn": sender, "worker_init_fn": sender.start})
    vars(loader.base_dataloader).update(own)
    _replay.logs.set(loader.base_dataloader, log)
    progress = progress_of(loader)
    progress.as_prepared = begun
    progress.first_sampler = next((each for each in _loaders.samplers(parts) if isinstance(each, RandomSampler)), None)


def follow(loader: Any, iterate: Callable[[Any], Iterator[Any]], report: Reporter) -> Iterator[Any]:
    """Yield what `iterate(loader)` does, which is accelerate's own pass."""
    # What looks into the user's objects comes before the generator, where trouble can still leave the pass to stock.
    origin, skip = origin_of(loader), _places.skips.get(loader)
    if skip and skip.batches:
        _places.take_the_offer(origin, skip.batches, report)
    return _run_pass(loader, iterate, progress_of(loader), _loaders.generators(origin), report)


def _undo_winding(loader: Any, progress: Progress, generators: dict[str, Any]) -> None:
    """A script may run its sampler through the earlier epochs by hand, which takes a restored one past its place.

    One that also drew from it in the first run, or that gives it a new seed, has another purpose.
    """
    rest, progress.at_rest = progress.at_rest, None
    if not rest or loader.use_stateful_dataloader or _randomness.are_equal(_randomness.states_of(generators), rest):
        return
    seeds = {name: each.initial_seed() for name, each in generators.items()}
    if progress.restored_epoch is None or seeds != {name: _loaders.seed_of(state) for name, state in rest.items()}:
        progress.is_drawn_from = True
    elif not progress.is_drawn_from and progress.passes and not _places.optimizer_steps:  # Loaders may share one.
        _randomness.set_states(generators, rest)


def _pass_to_repeat(loader: Any, progress: Progress, skipped: int) -> Pass | None:
    saved, restored = progress.current or progress.finished, progress.restored_epoch
    if saved is None or restored is None or loader.iteration not in (saved.epoch, restored):
        return None
    if saved.is_on_last_batch or saved is progress.finished:
        # A thread that prefetches ends a pass before the loop does. A smaller skip is meant for the next epoch.
        return saved if skipped and saved.batches - skipped < min(skipped, _DEEPEST_PREFETCH) else None
    return saved if skipped or loader.use_stateful_dataloader else None


def _as_the_first_rank(repeated: Pass | None) -> Pass | None:
    """A dispatcher broadcasts the batches that it reads again, so no rank may judge by its own record alone."""
    state = PartialState()
    if not (ranks := Ranks.of_job(state.process_index, state.num_processes)).all_have("accelerate.data-order"):
        return None
    first = ranks.from_first(repeated and dataclasses.replace(repeated, generators={}, random_at_start=None))
    return first and (repeated or dataclasses.replace(first, random_at_last_batch=None))


def _begin(
    loader: Any, batches: Iterator[Any], progress: Progress, generators: dict[str, Any], report: Reporter
) -> tuple[Pass, list[Any]]:
    """Returns the pass, and its first batch if it has one."""
    origin, skip, base = origin_of(loader), _places.skips.get(loader), loader.base_dataloader
    skipped = skip.batches if skip else 0
    if skip and loader.iteration == skip.epoch:  # Otherwise the script has set the copy's epoch itself.
        loader.iteration = origin.iteration
    repeated, was_just_restored = _pass_to_repeat(loader, progress, skipped), progress.restored_epoch is not None
    if skipped and _places.has_loaded and _loaders.is_dispatcher(loader) and not _loaders.is_stream(loader):
        repeated = _as_the_first_rank(repeated)
    as_prepared, progress.as_prepared, progress.restored_epoch = progress.as_prepared, None, None
    progress.finished = None
    progress.runs_on_copies |= skip is not None and not progress.was_restored
    if repeated is not None:
        loader.iteration = repeated.epoch
        progress.passes -= 1
    if skip and (loader.iteration or progress.was_restored) and _loaders.has_sampler_with_epochs(origin):
        origin.set_epoch(loader.iteration)  # The copy's own call does not reach a sampler behind its extra wrapper.
    before = _randomness.global_state()
    is_late = bool(base.persistent_workers and progress.was_restored and progress.passes)
    is_late &= not (skip and progress.runs_on_copies)
    carried = progress.workers_for_next_pass() if is_late and not _replay.has_workers(loader) else None
    if repeated is not None:
        current = dataclasses.replace(repeated, is_on_last_batch=False, was_left=False, workers=None)
        if skipped:
            current.batches = skipped
            first = _replay.skip_into(loader, batches, repeated, skipped, generators, is_late, report)
        else:
            _randomness.set_states(generators, repeated.generators)
            first = _replay.resume_stateful(loader, batches, repeated, not progress.passes, progress.first_sampler)
        current.random_at_last_batch = before
    else:
        if was_just_restored and loader.use_stateful_dataloader:
            with _replay.starting_workers(loader, carried, is_late):
                _replay.take_up_state(loader)
        current = Pass(loader.iteration, _randomness.states_of(generators), dict(before), before, skipped)
        if as_prepared is not None and not was_just_restored and _replay.has_workers(loader):
            current.generators, current.random_at_start = as_prepared.generators, as_prepared.random_at_start
        with _replay.starting_workers(loader, carried, is_late):
            first = _replay.start(loader, batches, before)
    progress.passes, progress.first_sampler = progress.passes + 1, None
    return current, first


class _Body:
    """Notices that the loop trains: between two batches it steps an optimizer, builds a graph or draws a number."""

    def __init__(self) -> None:
        self.trains = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        *before, random_state = self._marks()
        began, is_finalizing = next(_places.clock), sys.is_finalizing
        try:
            yield
        finally:
            if not is_finalizing():
                *after, new_state = self._marks()
                # Another loader that begins a pass, as in a `zip`, draws its seed.
                self.trains = after != before or (new_state != random_state and next(_places.clock) == began + 1)

    def _marks(self) -> tuple[Any, ...]:
        return _places.optimizer_steps, torch.autograd._get_sequence_nr(), torch.get_rng_state().numpy().tobytes()


def _run_pass(
    loader: Any, iterate: Callable[[Any], Iterator[Any]], progress: Progress, generators: Any, report: Reporter
) -> Iterator[Any]:
    origin, skip, watch = origin_of(loader), _places.skips.get(loader), progress.watch
    outer, outer_log = progress.current if progress.restored_epoch is None else None, progress.log
    passed_over = _places.offered_record(origin) if progress.offer and progress.offer.is_restart else None
    is_in_place = passed_over is not None and not _places.changes_the_order(origin, passed_over)
    _undo_winding(loader, progress, generators)
    if not torch.is_grad_enabled():  # It wants the data, as for rollouts or pseudo-labels.
        progress.held = None
    with progress.keeping_seeds():
        current, first = _begin(loader, batches := iterate(loader), progress, generators, report)
    progress.current, progress.log = current, _replay.logs.get(loader.base_dataloader)
    progress.last_read_at = next(_places.clock)
    body, steps, before, watch.is_checking = _Body(), _places.optimizer_steps, current.random_at_last_batch, False
    is_finalizing = sys.is_finalizing  # An iterator that a script keeps is closed after our globals have gone.
    try:
        for batch in itertools.chain((first.pop() for _ in range(len(first))), batches):  # No batch is kept.
            if watch.is_checking:
                watch.check(before or {})
            current.batches += 1
            current.random_at_last_batch, current.is_on_last_batch = before, loader.end_of_dataloader
            progress.is_used |= current.batches > 1 or current.is_on_last_batch
            if body.trains or not (progress.held or progress.offer):
                progress.has_trained |= _places.optimizer_steps != steps
                yield batch
            else:
                with body.watched():
                    yield batch
                if body.trains:
                    _training_goes_on(origin, passed_over, is_in_place, current.batches, report)
            before = watch.before_fetch()
    finally:
        if not is_finalizing():
            _leave(progress, current, outer, outer_log, generators, _places.optimizer_steps != steps)
            if body.trains:
                progress.held = progress.offer = None
    if progress.current is current:
        progress.current = None
    if _places.optimizer_steps != steps and progress.current is None and not loader.use_stateful_dataloader:
        _keep_finished(progress, current)
    if skip:
        origin.iteration = skip.epoch = loader.iteration = current.epoch + 1
    if progress.offer:
        progress.offer.epoch_at_load += 1
    if (held := progress.held) and held.idle_passes_left and held.optimizer_steps == _places.optimizer_steps:
        _places.go_to(origin, held.place)
        progress.held = held._replace(idle_passes_left=held.idle_passes_left - 1)
    else:
        progress.held = None


def _leave(
    progress: Progress, current: Pass, outer: Pass | None, outer_log: Any, generators: Any, has_stepped: bool
) -> None:
    """At a pass's end or `break`. `outer` was the loader's pass when this one began."""
    current.was_left = True
    progress.has_trained |= has_stepped
    if progress.restored_epoch is None:
        progress.at_rest = _randomness.states_of(generators)
    if progress.current is not current:
        return
    running = None if outer is None or outer.was_left or outer.is_on_last_batch else outer
    if running and (running.batches >= current.batches or (running.batches > 1 and not has_stepped)):
        progress.current, progress.log = outer, outer_log  # As when a callback previews a batch.
    elif not current.is_on_last_batch and _is_left_for_good(current, has_stepped, progress):
        progress.current = None


def _keep_finished(progress: Progress, finished: Pass) -> None:
    progress.finished, progress.steps_when_finished = finished, _places.optimizer_steps
    if not any(each is progress for each in _lately_finished):
        _lately_finished.append(progress)
    if len(_lately_finished) > _LOADERS_IN_ONE_LOOP:
        _lately_finished.popleft().finished = None


def _is_left_for_good(left: Pass, has_stepped: bool, progress: Progress) -> bool:
    """A preview, a part of a validation set, or an epoch of a fixed number of steps. Any other may be resumed."""
    is_habit, progress.last_break = progress.last_break == left.batches, left.batches
    return is_habit or (not has_stepped and (left.batches <= 1 or _places.optimizer_steps > 0))


def _training_goes_on(loader: Any, passed_over: Record | None, is_in_place: bool, batch: int, report: Reporter) -> None:
    progress = progress_of(loader)
    progress.held = progress.offer = None
    if passed_over is None or not _places.is_inside_a_pass(passed_over) or not _loaders.order_can_vary(loader):
        return
    batches = passed_over["unfinished"]["batches"]
    if (not is_in_place or batch <= batches) and not _loaders.keeps_its_own_place(loader):
        report.warn(
            f"the checkpoint was saved {batches} batches into an epoch, and this loader has begun a pass without "
            "skipping any, so its epoch and shuffle are not restored. Unless that epoch was over, or the script finds "
            f"its own place in it, iterate over accelerator.skip_first_batches(loader, {batches}).",
            topic="not skipped",
        )
