"""Knows which units a forward has left gathered, and whether their shards have changed since.

To reshard after every forward that has no backward would make generation and frozen models gather again and again, and
would hang ranks that run such a model alone. So a unit is resharded only where it is about to be used, and on evidence:

- An optimizer that trains it has stepped, or a change in place has raised a version counter.
- A change through `.data`, or by a foreach on DTensors, shows only in the values, so their fingerprints are compared.

Values may change in one rank's shard alone, so the ranks must compare together. Steps cannot tell them when, since a
rank may skip one alone. They do it in a forward that gathers other units anyway, if they have reduced a gradient since
the last one, until one of them has seen two steps. A unit that has changed by then is gathered in every forward. Later
each rank compares by itself, at growing intervals, and can only warn. They also compare when training goes on after an
evaluation, for which the script may have swapped an average in and out.

Nothing proves that all ranks are at such a place. One may run only the gathered part of a model, or have a grad mode of
its own. So they first vote through the store, and a rank that has seen no change waits briefly or not at all.

FSDP1 shows its gathered copy to no script, so where the ranks cannot tell, it is simply gathered again. A script may
have written to FSDP2's, with no trace, so that one is kept.
"""

from __future__ import annotations

import collections
import math
import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

from safe_modules._probes import fingerprints
from safe_modules._probes.models import is_dtensor, parameters_of, ranks_of
from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.fsdp import _freezing, _listing, _peers
from safe_modules.fixes.fsdp._unit_kinds import Fsdp1, Fsdp2

_STEPS_COMPARED_TOGETHER = 2
_MOST_COMPARISONS_TOGETHER = 512
"""For a job that steps rarely, or with no optimizer."""

_MOST_STEPS_BETWEEN_COMPARISONS = 512

_MOST_LOOKS, _BATCHES_FOR_A_LOOK = 4, 32
"""A loop that evaluates, or calls `unshard()`, in each step must not read the shards in each."""

_SECONDS_WITH_NO_CHANGE, _SECONDS_WITH_A_CHANGE = 5, 60


class _Kept:
    """A unit that stays gathered after its forward."""

    def __init__(self, kind: Any, members: frozenset[int]) -> None:
        _units[members] += 1
        self.kind, self.members, self.number = kind, members, _units[members]
        self.has_changed = self.keeps_changing = False
        """Whether it has ever been stale, and whether the ranks have agreed to gather it in every forward."""

        self.reductions: int | None = None
        """As of its last forward that `communicates`, or the last `unshard()` that gathered it."""

        # As of its last forward.
        self.versions: list[int] | None = None
        self.fingerprints: list[Tensor] | None = None
        self.awaits_backward = self.communicates = self.had_grad_enabled = False

        self.versions_of_copies: list[int] = []
        """FSDP2's, as they were gathered."""

        self.is_summoned_alone = False
        """The call under way gathers no other unit, so one rank may be making it without the others."""

        self.trained: set[int] = set()
        """The ids of its parameters that have awaited a gradient."""

        self.is_stepped = self.follows_a_step = False
        """Whether its own optimizer, and whether any, has stepped since its last forward."""

        self.is_swapped = self.is_gathered_by_an_evaluation = self.has_run_unchecked = self.has_lost_a_vote = False
        self.steps = 0
        self.comparisons_together_left, self.next_comparison_alone = _MOST_COMPARISONS_TOGETHER, 1
        self.looks: float = _MOST_LOOKS

    def takes_a_look(self) -> bool:
        """Whether the shards may be read once more, outside the two schedules."""
        may_look = self.looks >= 1
        self.looks -= may_look
        return may_look


class _Idle(NamedTuple):
    """An FSDP2 unit that had not run by the first step after it was made, as it was then."""

    fingerprints: list[Tensor]
    versions: list[int]
    steps: int


class _Thread(threading.local):
    steps = 0


_kept: Slot[_Kept] = Slot("kept")
_sharded: Slot[set[int]] = Slot("sharded")
"""For each optimizer: the ids of its sharded parameters."""

_idle: Slot[_Idle] = Slot("idle")
_this_thread = _Thread()

_reductions: collections.Counter[frozenset[int]] = collections.Counter()
"""By the ranks that made them, since two models on the same ranks may each have a process group of their own."""

_units: collections.Counter[frozenset[int]] = collections.Counter()
_last_vain_wait: dict[frozenset[int], int] = {}
"""The count of reductions then. Until the next, no other unit waits again."""


def _members(group: Any) -> frozenset[int]:
    return Ranks.of(group).once("members", lambda: frozenset(ranks_of(group)))


def note_reduction(group: Any) -> None:
    if group is not None and group.size() > 1:
        _reductions[_members(group)] += 1


def note_idle_units(units: list[Any]) -> None:
    """An average that is only evaluated now and then shows that it is updated before it is ever gathered."""
    for unit in units:
        _idle.set(unit, _Idle(_fingerprints(unit, Fsdp2) or [], _versions(Fsdp2.shards(unit)), _this_thread.steps))


def note_forward(handle: Any) -> None:
    if (kept := _kept.get(handle)) is not None:
        kept.versions = _versions(Fsdp1.holders(handle))
        if torch.is_inference_mode_enabled():
            Fsdp1.count_writes_to_empty_shards(handle)


def note_up_to_date(unit: Any, by_the_script: bool) -> None:
    """The gathered copy and the shards have just been made equal."""
    if (kept := _kept.get(unit)) is not None:
        kept.versions, kept.is_stepped = _versions(kept.kind.holders(unit)), False
        kept.fingerprints = None if by_the_script else kept.fingerprints


def note_gathering(unit: Any) -> None:
    if (kept := _kept.get(unit)) is not None:
        _freezing.apply_again(unit)
        kept.versions_of_copies = _versions(Fsdp2.copies(unit))
        note_up_to_date(unit, by_the_script=(by_the_script := unit._training_state.name == "IDLE"))
        kept.is_gathered_by_an_evaluation &= not by_the_script
        if by_the_script:  # The copy is new, and one rank may now run that part of the model alone.
            kept.reductions = _reductions[kept.members]
        if by_the_script and not kept.trained and kept.steps <= _STEPS_COMPARED_TOGETHER and kept.takes_a_look():
            kept.fingerprints = _fingerprints(unit, Fsdp2)


def note_resharding(unit: Any) -> None:
    _listing.list_the_copies_again(unit)
    _freezing.forget(unit)


def note_step(optimizer: Any) -> None:
    """Only a sharded optimizer's steps count. Any other may be one rank's own."""
    if sharded := _sharded.ensure(optimizer, lambda: _shards_of(optimizer)):
        _this_thread.steps += 1
        for unit, kept in _kept.items():
            if kept.kind is Fsdp2 and _is_updated_by_its_shards(unit, kept):
                _listing.list_the_shards(unit)
            kept.follows_a_step = True
            # A fused step raises no counter, and nor does any on a rank whose shard has no gradient.
            kept.is_stepped |= not kept.trained.isdisjoint(sharded)


def _is_updated_by_its_shards(unit: Any, kept: _Kept) -> bool:
    is_an_average = kept.has_changed and not kept.trained and Fsdp2.is_gathered(unit)
    return is_an_average and kept.versions_of_copies == _versions(Fsdp2.copies(unit))


def _was_updated_while_idle(unit: Any, kept: _Kept) -> bool:
    if (idle := _idle.pop(unit)) is None or not idle.fingerprints:
        return False
    kept.fingerprints = idle.fingerprints
    # A single write in several steps is a load, as of a teacher after a burn-in.
    writes = {now - before for now, before in zip(_versions(Fsdp2.shards(unit)), idle.versions, strict=True)}
    is_loaded = max(writes, default=0) == 1 and _this_thread.steps > idle.steps
    return not is_loaded and _values_have_changed(unit, kept)


def before_forward(fix: Fix, kind: Any, units: list[Any], communicates: bool) -> None:
    """`communicates` says that other units are sharded, so that a forward of the whole model needs all ranks."""
    for unit in units:
        if (group := kind.group(unit)) is None or group.size() == 1:
            continue
        if (kept := _kept.get(unit)) is None:
            kept = _kept.set(unit, _Kept(kind, _members(group)))
            Ranks.of(group).announce(fix.id)
            kept.has_changed = _was_updated_while_idle(unit, kept)
            if kind.is_gathered(unit) and not kept.has_changed:  # The script has gathered it, maybe to edit it.
                kept.fingerprints = _fingerprints(unit, kind)
        kept.steps, kept.communicates = kept.steps + kept.follows_a_step, communicates
        _listing.list_the_copies_again(unit)
        is_ours = kind.is_gathered(unit) and _must_be_gathered_again(fix, unit, kept)
        if is_ours:
            kind.reshard(unit)
        _begin_forward(unit, kept, is_ours)
        if kept.trained and not kept.awaits_backward:  # A student will now list its copies too, as it does unpatched.
            _listing.list_all_copies_again()


def note_summon(handle: Any, recurse: bool) -> None:
    if (kept := _kept.get(handle)) is not None:
        kept.is_summoned_alone = not recurse


def reshard_before_use(fix: Fix, unit: Any) -> bool:
    """A save or `summon_full_params` would read the old copy, and the latter would write it back over the shards."""
    if (kept := _kept.get(unit)) is None:
        return False
    is_alone, kept.is_summoned_alone = kept.is_summoned_alone, False
    if not kept.kind.is_gathered(unit):
        return False
    has_changed = kept.keeps_changing or _shows_a_change(unit, kept)
    # All ranks are here for the other units, which a sharded state dict gathers too. FSDP1 shows its copy to no script.
    is_harmless = kept.kind is Fsdp1 and kept.communicates and not is_alone
    may_have_changed = not has_changed and kept.fingerprints and not fingerprints.is_capturing()
    # FSDP1 comes here to save, and FSDP2 in `unshard()`, which may be called for each batch.
    if may_have_changed and (kept.kind is Fsdp1 or kept.takes_a_look()) and _values_have_changed(unit, kept):
        kept.has_changed = True
        if not is_harmless or not kept.comparisons_together_left:  # Then forwards may have used the old copy too.
            _warn(fix, kept)
    if not (has_changed or is_harmless) or not _all_have(fix, unit, kept):
        return False
    kept.kind.reshard(unit)
    return not has_changed or _note_a_change(fix, kept)


def _warn(fix: Fix, kept: _Kept) -> None:
    fix.warn(
        "a unit's shards have changed while it was still gathered from an earlier forward that had no backward, so it "
        f"runs on its old weights. {kept.kind.CURE}"
    )


def _begin_forward(unit: Any, kept: _Kept, we_have_resharded: bool) -> None:
    kept.reductions = _reductions[kept.members] if kept.communicates else kept.reductions
    kept.is_stepped = kept.follows_a_step = False
    trained = {id(each) for each in kept.kind.holders(unit) if each.requires_grad} if torch.is_grad_enabled() else set()
    kept.trained, kept.awaits_backward = trained or kept.trained, bool(trained)
    kept.had_grad_enabled = torch.is_grad_enabled()
    kept.is_gathered_by_an_evaluation &= not trained
    if not kept.kind.is_gathered(unit):
        kept.is_gathered_by_an_evaluation, kept.fingerprints = not trained, None
    if trained:
        kept.looks = min(kept.looks + 1 / _BATCHES_FOR_A_LOOK, _MOST_LOOKS)
    elif kept.fingerprints is None and not (kept.keeps_changing or kept.is_swapped):
        # What we reshard stays gathered. What the script or a backward does would be read each time, for nothing.
        is_news = kept.trained or not kept.kind.is_gathered(unit)
        if is_news and (we_have_resharded or kept.takes_a_look()):
            kept.fingerprints = _fingerprints(unit, kept.kind)


def _shows_a_change(unit: Any, kept: _Kept) -> bool:
    return kept.is_stepped or kept.versions not in (None, _versions(kept.kind.holders(unit)))


def _note_a_change(fix: Fix, kept: _Kept) -> bool:
    kept.has_changed = True
    fix.repaired("gathered again a unit that a forward had left gathered, since its shards had changed")
    return True


def _must_be_gathered_again(fix: Fix, unit: Any, kept: _Kept) -> bool:
    if kept.communicates and kept.keeps_changing:
        return _note_a_change(fix, kept)
    # A graph with collectives is captured by all ranks, whereas a mode may be one rank's own.
    may_wait = not fingerprints.is_capturing()
    all_may_be_here = kept.communicates and _follows_a_reduction(kept) and not kept.awaits_backward
    is_due = may_wait and all_may_be_here and kept.comparisons_together_left and _all_have(fix, unit, kept)
    if is_due and (verdict := _compare_together(fix, unit, kept)) is not None:
        return verdict
    if _shows_a_change(unit, kept):  # `_all_have` waits only the first time.
        return (may_wait or kept.has_changed) and _all_have(fix, unit, kept) and _note_a_change(fix, kept)
    if may_wait and _trains_after_an_evaluation(unit, kept) and kept.communicates:
        if kept.is_gathered_by_an_evaluation and _all_have(fix, unit, kept):
            return _was_swapped(fix, unit, kept)
        if kept.fingerprints and _values_have_changed(unit, kept):  # This rank may have evaluated alone.
            _warn(fix, kept)
    if may_wait and kept.steps >= kept.next_comparison_alone:
        kept.next_comparison_alone = kept.steps + min(kept.steps, _MOST_STEPS_BETWEEN_COMPARISONS)
        if _values_have_changed(unit, kept):
            _warn(fix, kept)
    return False


def _follows_a_reduction(kept: _Kept) -> bool:
    """A thread that runs beside the training loop meets its reductions in another order on each rank."""
    is_the_loop = _this_thread.steps > 0 or threading.current_thread() is threading.main_thread()
    return is_the_loop and kept.reductions not in (None, _reductions[kept.members])


def _trains_after_an_evaluation(unit: Any, kept: _Kept) -> bool:
    if not kept.trained or kept.awaits_backward or not torch.is_grad_enabled():
        return False
    return not kept.had_grad_enabled or any(each.requires_grad for each in kept.kind.holders(unit))


def _was_swapped(fix: Fix, unit: Any, kept: _Kept) -> bool:
    if kept.is_swapped:
        return _note_a_change(fix, kept)
    if kept.fingerprints is None:
        kept.has_run_unchecked = True
        return False
    has_changed = _values_have_changed(unit, kept)
    seconds = math.inf if has_changed else _SECONDS_WITH_NO_CHANGE  # Rank 0 may be scoring the samples.
    is_in_favour = (has_changed or _holds_nothing_trained(unit, kept)) and not kept.has_lost_a_vote
    kept.is_swapped = _all_vote_for(fix, unit, kept, "swap", is_in_favour, seconds)
    if has_changed and not kept.is_swapped:
        _warn(fix, kept)
        kept.has_lost_a_vote = True  # It might wait as long again, to say the same.
    return _act_on(fix, kept, is_unknown=False, has_changed=kept.is_swapped)


def _holds_nothing_trained(unit: Any, kept: _Kept) -> bool:
    shards = kept.kind.shards(unit) or []
    trained = [each for each in shards if id(each) in kept.trained] or shards  # A flat shard is no parameter.
    return bool(trained) and not any(getattr(each, "_local_tensor", each).numel() for each in trained)


def _compare_together(fix: Fix, unit: Any, kept: _Kept) -> bool | None:
    """`None` if some rank has not come."""
    is_unknown, has_changed = kept.fingerprints is None, _shows_a_change(unit, kept) or _values_have_changed(unit, kept)
    seconds = _SECONDS_WITH_A_CHANGE if has_changed else _SECONDS_WITH_NO_CHANGE
    may_wait = _last_vain_wait.get(kept.members) != _reductions[kept.members]
    if not _all_vote_for(fix, unit, kept, "comparison", may_wait, seconds):
        _last_vain_wait[kept.members] = _reductions[kept.members]
        kept.comparisons_together_left //= 8  # So a model waits in vain four times at most.
        kept.has_run_unchecked |= has_changed
        return None
    unknown, changed, steps = Ranks.of(kept.kind.group(unit)).largest(
        [is_unknown, has_changed, kept.steps], unit.device
    )
    is_settled, kept.keeps_changing = steps >= _STEPS_COMPARED_TOGETHER and not unknown, bool(changed)
    kept.comparisons_together_left = 0 if is_settled else kept.comparisons_together_left - 1
    return _act_on(fix, kept, bool(unknown), kept.keeps_changing)


def _all_vote_for(fix: Fix, unit: Any, kept: _Kept, what: str, is_in_favour: bool, seconds: float) -> bool:
    topic = f"{what} {kept.number}.{_reductions[kept.members]}"
    return Ranks.of(kept.kind.group(unit)).all_vote_for(fix.id, topic, is_in_favour, seconds)


def _act_on(fix: Fix, kept: _Kept, is_unknown: bool, has_changed: bool) -> bool:
    if has_changed and kept.has_run_unchecked:
        _warn(fix, kept)
    kept.has_run_unchecked = is_unknown and kept.kind is Fsdp2
    return _note_a_change(fix, kept) if has_changed else is_unknown and kept.kind is Fsdp1


def _values_have_changed(unit: Any, kept: _Kept) -> bool:
    """It waits for the device."""
    if (now := _fingerprints(unit, kept.kind)) is None:
        return False
    before = kept.fingerprints = kept.fingerprints or now
    return not all(map(torch.equal, before, now))


def _all_have(fix: Fix, unit: Any, kept: _Kept) -> bool:
    return _peers.all_have(fix.id, Ranks.of(kept.kind.group(unit)), unit.device)


def _shards_of(optimizer: Any) -> set[int]:
    return {id(each) for each in parameters_of(optimizer) if is_dtensor(each) or _is_fsdp_flattened(each)}


def _versions(tensors: list[Tensor]) -> list[int]:
    return list(map(_version, tensors))


def _version(tensor: Tensor) -> int:
    """`is_inference` cannot tell. A parameter whose `.data` was set in that mode keeps its counter."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return 0


def _fingerprints(unit: Any, kind: Any) -> list[Tensor] | None:
    if not fingerprints.may_look() or (shards := kind.shards(unit)) is None:
        return None
    with fingerprints.looking():
        readable = (each for each in map(fingerprints.plain_values, shards) if each is not None)
        return list(map(fingerprints.fingerprint, readable))
