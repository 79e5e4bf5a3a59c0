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

FSDP1 shows its gathered copy to no script, so where the ranks cannot tell, it is simply gathered again. A script may
have written to FSDP2's, with no trace, so that one is kept.
"""

from __future__ import annotations

import threading
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

from safe_modules._probes import fingerprints
from safe_modules._probes.models import is_dtensor, parameters_of
from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.fsdp import _freezing, _kept_units, _listing, _votes
from safe_modules.fixes.fsdp._kept_units import Kept, members_of, reductions, versions_of
from safe_modules.fixes.fsdp._unit_kinds import Fsdp1, Fsdp2

_MOST_STEPS_BETWEEN_COMPARISONS = 512


class _Idle(NamedTuple):
    """An FSDP2 unit that had not run by the first step after it was made, as it was then."""

    fingerprints: list[Tensor]
    versions: list[int]
    steps: int


class _Thread(threading.local):
    steps = 0


_kept: Slot[Kept] = Slot("kept")
_sharded: Slot[set[int]] = Slot("sharded")
"""For each optimizer: the ids of its sharded parameters."""

_idle: Slot[_Idle] = Slot("idle")
_this_thread = _Thread()


def note_reduction(group: Any) -> None:
    if group is not None and group.size() > 1:
        reductions[members_of(group)] += 1


def note_idle_units(units: list[Any]) -> None:
    """An average that is only evaluated now and then shows that it is updated before it is ever gathered."""
    for unit in units:
        values = _kept_units.fingerprints_of(unit, Fsdp2) or []
        _idle.set(unit, _Idle(values, versions_of(Fsdp2.shards(unit)), _this_thread.steps))


def note_forward(handle: Any) -> None:
    if (kept := _kept.get(handle)) is not None:
        kept.versions = versions_of(Fsdp1.holders(handle))
        if torch.is_inference_mode_enabled():
            Fsdp1.count_writes_to_empty_shards(handle)


def note_up_to_date(unit: Any, by_the_script: bool) -> None:
    """The gathered copy and the shards have just been made equal."""
    if (kept := _kept.get(unit)) is not None:
        kept.versions, kept.is_stepped = versions_of(kept.kind.holders(unit)), False
        kept.fingerprints = None if by_the_script else kept.fingerprints


def note_gathering(unit: Any) -> None:
    if (kept := _kept.get(unit)) is not None:
        _freezing.apply_again(unit)
        kept.versions_of_copies = versions_of(Fsdp2.copies(unit))
        note_up_to_date(unit, by_the_script=(by_the_script := unit._training_state.name == "IDLE"))
        kept.is_gathered_by_an_evaluation &= not by_the_script
        if by_the_script:  # The copy is new, and one rank may now run that part of the model alone.
            kept.reductions = reductions[kept.members]
        if by_the_script and not kept.trained and kept.steps <= _votes.STEPS_COMPARED_TOGETHER and kept.takes_a_look():
            kept.fingerprints = _kept_units.fingerprints_of(unit, Fsdp2)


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


def _is_updated_by_its_shards(unit: Any, kept: Kept) -> bool:
    is_an_average = kept.has_changed and not kept.trained and Fsdp2.is_gathered(unit)
    return is_an_average and kept.versions_of_copies == versions_of(Fsdp2.copies(unit))


def _was_updated_while_idle(unit: Any, kept: Kept) -> bool:
    if (idle := _idle.pop(unit)) is None or not idle.fingerprints:
        return False
    kept.fingerprints = idle.fingerprints
    # A single write in several steps is a load, as of a teacher after a burn-in.
    writes = {now - before for now, before in zip(versions_of(Fsdp2.shards(unit)), idle.versions, strict=True)}
    is_loaded = max(writes, default=0) == 1 and _this_thread.steps > idle.steps
    return not is_loaded and kept.values_have_changed(unit)


def before_forward(fix: Fix, kind: Any, units: list[Any], communicates: bool) -> None:
    """`communicates` says that other units are sharded, so that a forward of the whole model needs all ranks."""
    for unit in units:
        if (group := kind.group(unit)) is None or group.size() == 1:
            continue
        if (kept := _kept.get(unit)) is None:
            kept = _kept.set(unit, Kept(kind, members_of(group)))
            Ranks.of(group).announce(fix.id)
            kept.has_changed = _was_updated_while_idle(unit, kept)
            if kind.is_gathered(unit) and not kept.has_changed:  # The script has gathered it, maybe to edit it.
                kept.fingerprints = _kept_units.fingerprints_of(unit, kind)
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
    has_changed = kept.keeps_changing or kept.shows_a_change(unit)
    # All ranks are here for the other units, which a sharded state dict gathers too. FSDP1 shows its copy to no script.
    is_harmless = kept.kind is Fsdp1 and kept.communicates and not is_alone
    may_have_changed = not has_changed and kept.fingerprints and not fingerprints.is_capturing()
    # FSDP1 comes here to save, and FSDP2 in `unshard()`, which may be called for each batch.
    if may_have_changed and (kept.kind is Fsdp1 or kept.takes_a_look()) and kept.values_have_changed(unit):
        kept.has_changed = True
        if not is_harmless or not kept.comparisons_together_left:  # Then forwards may have used the old copy too.
            kept.warn(fix)
    if not (has_changed or is_harmless) or not kept.all_have(fix, unit):
        return False
    kept.kind.reshard(unit)
    return not has_changed or kept.note_a_change(fix)


def _begin_forward(unit: Any, kept: Kept, we_have_resharded: bool) -> None:
    kept.reductions = reductions[kept.members] if kept.communicates else kept.reductions
    kept.is_stepped = kept.follows_a_step = False
    trained = {id(each) for each in kept.kind.holders(unit) if each.requires_grad} if torch.is_grad_enabled() else set()
    kept.trained, kept.awaits_backward = trained or kept.trained, bool(trained)
    kept.had_grad_enabled = torch.is_grad_enabled()
    kept.is_gathered_by_an_evaluation &= not trained
    if not kept.kind.is_gathered(unit):
        kept.is_gathered_by_an_evaluation, kept.fingerprints = not trained, None
    if trained:
        kept.note_a_batch()
    elif kept.fingerprints is None and not (kept.keeps_changing or kept.is_swapped):
        # What we reshard stays gathered. What the script or a backward does would be read each time, for nothing.
        is_news = kept.trained or not kept.kind.is_gathered(unit)
        if is_news and (we_have_resharded or kept.takes_a_look()):
            kept.fingerprints = _kept_units.fingerprints_of(unit, kept.kind)


def _must_be_gathered_again(fix: Fix, unit: Any, kept: Kept) -> bool:
    if kept.communicates and kept.keeps_changing:
        return kept.note_a_change(fix)
    # A graph with collectives is captured by all ranks, whereas a mode may be one rank's own.
    may_wait = not fingerprints.is_capturing()
    all_may_be_here = kept.communicates and _follows_a_reduction(kept) and not kept.awaits_backward
    is_due = may_wait and all_may_be_here and kept.comparisons_together_left and kept.all_have(fix, unit)
    if is_due and (verdict := _votes.compare_together(fix, unit, kept)) is not None:
        return verdict
    if kept.shows_a_change(unit):  # `all_have` waits only the first time.
        return (may_wait or kept.has_changed) and kept.all_have(fix, unit) and kept.note_a_change(fix)
    if may_wait and _trains_after_an_evaluation(unit, kept) and kept.communicates:
        if kept.is_gathered_by_an_evaluation and kept.all_have(fix, unit):
            return _votes.was_swapped(fix, unit, kept)
        if kept.fingerprints and kept.values_have_changed(unit):  # This rank may have evaluated alone.
            kept.warn(fix)
    if may_wait and kept.steps >= kept.next_comparison_alone:
        kept.next_comparison_alone = kept.steps + min(kept.steps, _MOST_STEPS_BETWEEN_COMPARISONS)
        if kept.values_have_changed(unit):
            kept.warn(fix)
    return False


def _follows_a_reduction(kept: Kept) -> bool:
    """A thread that runs beside the training loop meets its reductions in another order on each rank."""
    is_the_loop = _this_thread.steps > 0 or threading.current_thread() is threading.main_thread()
    return is_the_loop and kept.reductions not in (None, reductions[kept.members])


def _trains_after_an_evaluation(unit: Any, kept: Kept) -> bool:
    if not kept.trained or kept.awaits_backward or not torch.is_grad_enabled():
        return False
    return not kept.had_grad_enabled or any(each.requires_grad for each in kept.kind.holders(unit))


def _shards_of(optimizer: Any) -> set[int]:
    return {id(each) for each in parameters_of(optimizer) if is_dtensor(each) or _is_fsdp_flattened(each)}
