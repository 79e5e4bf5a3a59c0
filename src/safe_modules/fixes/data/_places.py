"""Keeps where each prepared loader stands, and takes it to the place that a checkpoint describes.

A script may load a checkpoint for many reasons, so a loaded place is only *offered*, and taken on evidence:

- At once, if it lies between epochs and this process has not used its loaders: that is a restart. The loader then comes
  back to it after each pass that trains on nothing, for a loop that gets there by running through the earlier epochs.
- Otherwise when the script skips batches. One that does not may skip by hand, may want a new shuffle, or may be rolling
  back from a bad batch. These look alike, so they get what they would get unpatched.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from typing import Any, NamedTuple

from accelerate import PartialState

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import Slot
from safe_modules.fixes.data import _loaders, _randomness, _workers
from safe_modules.fixes.data._replay import Pass

Record = dict[str, Any]
"""One loader's entry in the checkpoint."""

_progress: Slot[Progress] = Slot("progress")
skips: Slot[_Skip] = Slot("skip")
clock = itertools.count()
optimizer_steps = 0
has_loaded = False
scripts_seed: int | None = None
"""The latest that `set_seed` was given."""


@dataclasses.dataclass
class Offer:
    records: list[Record]
    """The likeliest first. The script may yet seed the loader, so they are matched when one is taken."""

    is_restart: bool
    epoch_at_load: int
    passes_at_load: int


class Restart(NamedTuple):
    """A place that was taken at a restart, and to which the loader comes back until training goes on."""

    place: Record
    idle_passes_left: int
    optimizer_steps: int


@dataclasses.dataclass
class Progress:
    """All that is known of one loader."""

    # From `prepare`.
    identity: _loaders.Identity | None = None
    prepared_at: int = dataclasses.field(default_factory=clock.__next__)
    scripts_seed: int | None = None
    as_prepared: Pass | None = None
    """A stateful loader with workers begins its first pass in `prepare`, with `first_sampler`."""
    first_sampler: Any = None

    # Where it stands. A checkpoint has these.
    passes: int = 0
    current: Pass | None = None
    finished: Pass | None = None
    """The latest, if it trained."""
    steps_when_finished: int = 0
    log: _workers.Log | None = None

    # How the script has been seen to use it.
    last_read_at: int = -1
    has_trained: bool = False
    is_used: bool = False
    """It has given more than a preview."""
    last_break: int | None = None
    runs_on_copies: bool = False
    """The script skips in ordinary epochs too, and each such copy of the loader has workers of its own."""
    at_rest: _randomness.State | None = None
    """The loader's generators, as we last saw them outside a pass."""
    is_drawn_from: bool = False
    """The script uses those generators between passes."""
    watch: _randomness.FetchWatch = dataclasses.field(default_factory=_randomness.FetchWatch)

    # After a load: a place is first on `offer`, then taken, and then perhaps `held`.
    offer: Offer | None = None
    was_restored: bool = False
    restored_epoch: int | None = None
    """Set when a place is taken until the next pass begins, to tell whether the script has chosen another since."""
    restored_workers: _workers.States | None = None
    held: Restart | None = None
    under_own_seed: Record | None = None
    """Its place before a restart from the checkpoint of a run that had another seed."""

    def keeping_seeds(self) -> contextlib.AbstractContextManager[None]:
        return self.identity.keeping_seeds() if self.identity else contextlib.nullcontext()

    def workers_for_next_pass(self) -> _workers.States | None:
        return self.log.for_next_pass() if self.log else self.restored_workers


@dataclasses.dataclass
class _Skip:
    origin: Any
    batches: int
    epoch: int


def note_step() -> None:
    global optimizer_steps
    optimizer_steps += 1


def note_seed(seed: int) -> None:
    """A script that repeats its own seed after it has loaded another run's checkpoint wants a shuffle of its own."""
    global scripts_seed
    scripts_seed = seed
    for loader, progress in _progress.items() if has_loaded else ():
        if progress.under_own_seed and progress.restored_epoch is not None and seed == progress.scripts_seed:
            _go_to_with_seed(loader, progress.under_own_seed)
            progress.restored_epoch, progress.was_restored = None, False
            held = progress.held if PartialState().num_processes > 1 else None  # The ranks' epochs must stay equal.
            progress.held = held and held._replace(place=progress.under_own_seed)


def origin_of(loader: Any) -> Any:
    return skip.origin if (skip := skips.get(loader)) else loader


def progress_of(loader: Any) -> Progress:
    return _progress.ensure(origin_of(loader), Progress)


def identity_of(loader: Any) -> dict[str, Any]:
    known = progress_of(loader).identity
    return known.describe(loader) if known else {"length": _loaders.length_of(loader)}


def place_of(loader: Any) -> Record:
    """What decides the order of its next pass."""
    sampler = _loaders.seedable_sampler(loader)
    return {
        "epoch": int(loader.iteration),
        "passes": progress_of(loader).passes,
        "seed": None if sampler is None else int(sampler.initial_seed),
        "generators": _randomness.states_of(_loaders.generators(loader)),
    }


def is_inside_a_pass(saved: Record) -> bool:
    return bool(saved["unfinished"]) and not saved["unfinished"]["is_on_last_batch"]


def offered_record(loader: Any) -> Record | None:
    offer = progress_of(loader).offer
    present = identity_of(loader) if offer else {}
    return next((r for r in (offer.records if offer else ()) if not _loaders.differences(r["identity"], present)), None)


def offer(loader: Any, records: list[Record], is_restart: bool, report: Reporter) -> None:
    progress = progress_of(loader)
    progress.offer, progress.held = Offer(records, is_restart, loader.iteration, progress.passes), None
    if (saved := offered_record(loader)) is None:
        return
    if optimizer_steps and not saved["passes"]:  # As when each fold starts from the same initial weights.
        progress.offer = None
    elif is_restart and not is_inside_a_pass(saved):
        is_another_runs = saved.get("scripts_seed") not in (None, progress.scripts_seed)
        progress.under_own_seed = _own_place(loader, saved) if is_another_runs else None
        _take(loader, saved, report)
        if not loader.use_stateful_dataloader and not saved.get("only_evaluates"):
            progress.held = Restart(saved, saved["epoch"], optimizer_steps)
    elif loader.use_stateful_dataloader and is_inside_a_pass(saved):  # It skips by itself.
        _take(loader, saved, report)


def _own_place(loader: Any, saved: Record) -> Record:
    """Ranks may judge a seed differently, so they take back only the generators, which follow rank 0's."""
    own = place_of(loader) | {"unfinished": None}
    return own if PartialState().num_processes == 1 else own | {"epoch": saved["epoch"], "seed": saved["seed"]}


def _take(loader: Any, saved: Record, report: Reporter) -> None:
    if changes_the_order(loader, saved):
        report.repaired(f"restored a data loader to epoch {saved['epoch']} and its shuffle")
    _go_to_with_seed(loader, saved)


def _go_to_with_seed(loader: Any, saved: Record) -> None:
    go_to(loader, saved)
    if (sampler := _loaders.seedable_sampler(loader)) is not None and saved["seed"] is not None:
        sampler.initial_seed = saved["seed"]


def go_to(loader: Any, saved: Record) -> None:
    progress, base = progress_of(loader), loader.base_dataloader
    loader.iteration = progress.restored_epoch = saved["epoch"]
    progress.passes, progress.was_restored, progress.offer = saved["passes"], True, None
    progress.current = saved["unfinished"] and Pass(**saved["unfinished"])
    progress.finished = Pass(**saved["finished"]) if saved.get("finished") else None
    progress.runs_on_copies = saved.get("runs_on_copies", False)
    progress.log, progress.restored_workers = None, saved.get("workers")
    if saved.get("workers") and not loader.use_stateful_dataloader:
        base._iterator = None  # Persistent workers take on their states as they start.
    with progress.keeping_seeds():
        _randomness.set_states(generators := _loaders.generators(loader), saved["generators"])
    progress.at_rest, progress.is_drawn_from = _randomness.states_of(generators), saved.get("is_drawn_from", True)


def changes_the_order(loader: Any, saved: Record) -> bool:
    """Within its first epoch, a loader that the program has built in the same way is often in place already."""
    if not _loaders.order_can_vary(loader):
        return False
    place, sampler = saved["unfinished"] or saved, _loaders.seedable_sampler(loader)
    if sampler is not None:
        return (place["epoch"], saved["seed"]) != (loader.iteration, sampler.initial_seed)
    states = _randomness.states_of(_loaders.generators(loader))
    if not states:  # It shuffles with the global generator, which is restored to the save and not to the pass's start.
        return bool(saved["unfinished"]) or place["epoch"] != loader.iteration
    is_equal = all(name in states and state.equal(states[name]) for name, state in place["generators"].items())
    return place["epoch"] != loader.iteration or not is_equal


def take_the_offer(loader: Any, skipped: int, report: Reporter) -> None:
    progress = progress_of(loader)
    progress.held = None
    if (offered := progress.offer) is None:
        return
    if (saved := offered_record(loader)) is None:
        progress.offer = None
        _warn_of_other_data(loader, [each for each in offered.records if is_inside_a_pass(each)], report)
        return
    then, now = saved.get("global_batch"), _loaders.global_batch(loader)
    gap = saved["unfinished"]["batches"] * then - skipped * now if then and now and is_inside_a_pass(saved) else 0
    if now and then != now and abs(gap) >= now:
        report.warn(
            f"the global batch was {then} and is now {now}, so skipping {skipped} batches "
            f"{'repeats' if gap > 0 else 'leaves out'} {abs(gap)} examples. Keep the batch size times the world size, "
            f"or skip {skipped + gap // now}."
        )
    epoch = loader.iteration
    _take(loader, saved, report)
    if epoch != offered.epoch_at_load:  # The script has chosen it.
        loader.iteration = epoch


def _warn_of_other_data(loader: Any, records: list[Record], report: Reporter) -> None:
    present = identity_of(loader)
    changes = [_loaders.differences(each["identity"], present) for each in records]
    if _loaders.order_can_vary(loader) and any(each and each <= {"length", "content"} for each in changes):
        report.warn(
            "this data loader has other examples, or another length, than the one in the checkpoint, so its order is "
            "not restored. To resume exactly, keep the data."
        )


def link(copy: Any, loader: Any, batches: int, report: Reporter) -> None:
    """Make the result of `skip_first_batches` run the loader's own pass."""
    skipped = batches + (skip.batches if (skip := skips.get(loader)) else 0)
    if batches:
        take_the_offer(origin_of(loader), skipped, report)
    if copy.iteration != loader.iteration and _loaders.order_can_vary(loader):
        report.repaired(
            f"skip_first_batches skipped within epoch {loader.iteration}, where the job stopped, not the first"
        )
    copy.iteration = loader.iteration
    skips.set(copy, _Skip(origin_of(loader), skipped, loader.iteration))
