"""Follows a loader that accelerate prepared through its passes, and repeats the one that a checkpoint interrupted."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._data import randomness, replay
from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import Slot

_progress: Slot[Progress] = Slot("progress")
_skips: Slot[_Skip] = Slot("skip")
has_given_seed: Slot[bool] = Slot("has_given_seed")
"""A `data_seed` stands after a resume: a new one is the usual way round a bad stretch of data."""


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


@dataclasses.dataclass
class Progress:
    passes: int = 0
    current: Pass | None = None

    restored_epoch: int | None = None
    """Set by a load until the next pass begins, to tell whether the program has chosen another epoch since."""

    was_restored: bool = False

    if_skipped: tuple[dict[str, Any], int] | None = None
    """A place inside a pass that was loaded and is not taken yet, and the loader's epoch at that time."""

    watch: randomness.FetchWatch = dataclasses.field(default_factory=randomness.FetchWatch)


@dataclasses.dataclass
class _Skip:
    origin: Any
    batches: int
    epoch: int


def origin_of(loader: Any) -> Any:
    return skip.origin if (skip := _skips.get(loader)) else loader


def progress_of(loader: Any) -> Progress:
    return _progress.ensure(origin_of(loader), Progress)


def is_inside_a_pass(saved: dict[str, Any]) -> bool:
    unfinished = saved["unfinished"]
    return bool(unfinished) and not (unfinished["is_on_last_batch"] or unfinished["was_left"])


def restore(loader: Any, saved: dict[str, Any], report: Reporter) -> None:
    """Bring a loader to the place that a checkpoint describes.

    A place inside a pass is taken only once the program skips into that pass. A program that does not may skip by
    hand, or may want a new shuffle. The two look alike, so both get what they would get unpatched. So does a program
    that rolls a running job back, and would otherwise try the same epoch again for ever.
    """
    if (is_inside_a_pass(saved) or loader.iteration > saved["epoch"]) and not loader.use_stateful_dataloader:
        progress_of(loader).if_skipped = saved, loader.iteration
    else:
        _take_place(loader, saved, report)


def _take_place(loader: Any, saved: dict[str, Any], report: Reporter) -> None:
    if changes_the_order(loader, saved):
        report.repaired(
            f"restored a data loader to epoch {saved['epoch']} and its shuffle. If the loop gets there by running "
            "through the earlier epochs itself, set SAFE_MODULES_DISABLE=accelerate.data-order."
        )
    go_to(loader, saved)
    sampler = randomness.seedable_sampler(loader)
    if sampler is not None and saved["seed"] is not None and not has_given_seed.get(sampler):
        sampler.initial_seed = saved["seed"]


def go_to(loader: Any, saved: dict[str, Any]) -> None:
    progress = progress_of(loader)
    loader.iteration = progress.restored_epoch = saved["epoch"]
    progress.passes, progress.was_restored, progress.if_skipped = saved["passes"], True, None
    progress.current = saved["unfinished"] and Pass(**saved["unfinished"])
    randomness.set_states(randomness.generators(loader), saved["generators"])


def changes_the_order(loader: Any, saved: dict[str, Any]) -> bool:
    """Within its first epoch, a loader that the program has built in the same way is often in place already."""
    if not randomness.order_can_vary(loader):
        return False
    place, sampler = saved["unfinished"] or saved, randomness.seedable_sampler(loader)
    if sampler is not None:
        return (place["epoch"], saved["seed"]) != (loader.iteration, sampler.initial_seed)
    states = randomness.states_of(randomness.generators(loader))
    if not states:  # It shuffles with the global generator, which is restored to the save and not to the pass's start.
        return bool(saved["unfinished"]) or place["epoch"] != loader.iteration
    is_equal = all(name in states and state.equal(states[name]) for name, state in place["generators"].items())
    return place["epoch"] != loader.iteration or not is_equal


def _skip_into_loaded_pass(loader: Any, report: Reporter) -> None:
    if (loaded := progress_of(loader).if_skipped) is not None:
        (saved, epoch_at_load), epoch = loaded, loader.iteration
        _take_place(loader, saved, report)
        if epoch != epoch_at_load:  # The program has chosen it.
            loader.iteration = epoch


def _warn_of_another_batch(loader: Any, skipped: int, report: Reporter) -> None:
    saved = (progress_of(loader).if_skipped or [None])[0]
    if not saved or not is_inside_a_pass(saved):
        return
    then, now = saved.get("global_batch"), randomness.global_batch(loader)
    if then and now and then != now and abs(gap := saved["unfinished"]["batches"] * then - skipped * now) >= now:
        report.warn(
            f"the global batch was {then} and is now {now}, so skipping {skipped} batches "
            f"{'repeats' if gap > 0 else 'leaves out'} {abs(gap)} examples. Keep the batch size times the world size, "
            f"or skip {skipped + gap // now}."
        )


def link(copy: Any, loader: Any, batches: int, report: Reporter) -> None:
    """Make the result of `skip_first_batches` run the loader's own pass."""
    earlier = skip.batches if (skip := _skips.get(loader)) else 0
    if batches:
        _warn_of_another_batch(origin_of(loader), earlier + batches, report)
        _skip_into_loaded_pass(origin_of(loader), report)
    if copy.iteration != loader.iteration and randomness.order_can_vary(loader):
        report.repaired(
            f"skip_first_batches skipped within epoch {loader.iteration}, where the job stopped, not the first"
        )
    copy.iteration = loader.iteration
    _skips.set(copy, _Skip(origin_of(loader), earlier + batches, loader.iteration))


def _pass_to_repeat(loader: Any, progress: Progress, skipped: int) -> Pass | None:
    saved = progress.current
    if (
        saved is None
        or progress.restored_epoch is None
        or loader.iteration not in (saved.epoch, progress.restored_epoch)
    ):
        return None
    skips_by_itself = loader.use_stateful_dataloader and not (saved.is_on_last_batch or saved.was_left)
    return saved if skipped or skips_by_itself else None


def follow(loader: Any, iterate: Callable[[Any], Iterator[Any]], report: Reporter) -> Iterator[Any]:
    """Yield what `iterate(loader)` does, which is accelerate's own pass."""
    # What looks into the user's objects comes before the generator, where trouble can still leave the pass to stock.
    origin, progress, skip = origin_of(loader), progress_of(loader), _skips.get(loader)
    if skip and skip.batches:
        _skip_into_loaded_pass(origin, report)
    elif progress.if_skipped is not None:
        (saved, epoch_at_load), progress.if_skipped = progress.if_skipped, None
        if epoch_at_load <= saved["epoch"] and randomness.order_can_vary(origin):
            batches = saved["unfinished"]["batches"]
            report.warn(
                f"the checkpoint was saved {batches} batches into an epoch, and this loader starts a pass without "
                "skipping any, so its epoch and shuffle are not restored. To go on exactly where the job stopped, "
                f"iterate over accelerator.skip_first_batches(loader, {batches}).",
                topic="not skipped",
            )
    return _run_pass(loader, iterate, progress, randomness.generators(origin), report)


def _was_a_peek(inner: Pass, outer: Pass | None) -> bool:
    """As when a callback previews a batch while the training pass goes on."""
    is_running = outer is not None and not (outer.was_left or outer.is_on_last_batch) and outer.batches >= inner.batches
    return is_running and not inner.is_on_last_batch


def _run_pass(
    loader: Any,
    iterate: Callable[[Any], Iterator[Any]],
    progress: Progress,
    generators: dict[str, Any],
    report: Reporter,
) -> Iterator[Any]:
    origin, skip, watch = origin_of(loader), _skips.get(loader), progress.watch
    skipped = skip.batches if skip else 0
    if skip and loader.iteration == skip.epoch:  # Otherwise the program has set the copy's epoch itself.
        loader.iteration = origin.iteration
    repeated = _pass_to_repeat(loader, progress, skipped)
    was_just_restored, progress.restored_epoch = progress.restored_epoch is not None, None
    if repeated is not None:
        loader.iteration = repeated.epoch
        progress.passes -= 1
    if progress.was_restored and progress.passes:
        replay.start_persistent_workers(loader, generators, report)
    if was_just_restored and repeated is None:
        replay.start_stateful_loader(loader, generators)
    if skip:
        origin.set_epoch(loader.iteration)  # The copy's own call does not reach a sampler behind its extra wrapper.
    before = randomness.global_state()
    if repeated is None:
        current = Pass(loader.iteration, randomness.states_of(generators), before)
        before = dict(before)
        batches = replay.noting_the_read_ahead(loader, iterate(loader), before)
    else:
        current = dataclasses.replace(repeated, is_on_last_batch=False, was_left=False)
        randomness.set_states(generators, repeated.generators)
        batches = replay.repeat(loader, iterate, repeated, skipped, not progress.passes, report)
    current.batches, enclosing = skipped, None if was_just_restored else progress.current
    progress.current, progress.passes, watch.is_checking = current, progress.passes + 1, False
    try:
        for batch in batches:
            if watch.is_checking:
                watch.check(before)
            current.batches += 1
            current.random_at_last_batch, current.is_on_last_batch = before, loader.end_of_dataloader
            yield batch
            before = watch.before_fetch()
    finally:
        current.was_left = True
        if progress.current is current and _was_a_peek(current, enclosing):
            progress.current = enclosing
    if progress.current is current:
        progress.current = None
    if skip:
        origin.iteration = skip.epoch = loader.iteration = current.epoch + 1
