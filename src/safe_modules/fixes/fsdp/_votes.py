"""Lets the ranks decide together whether a unit that stays gathered has changed in its values alone.

Nothing proves that all ranks are in the same forward. One may run only the gathered part of a model, or have a grad
mode of its own. So they first vote through the store, and a rank that has seen no change waits briefly or not at all.
"""

from __future__ import annotations

import math
from typing import Any

from safe_modules._runtime.ranks import Ranks
from safe_modules.engine.fix import Fix
from safe_modules.fixes.fsdp._kept_units import Kept, reductions
from safe_modules.fixes.fsdp._unit_kinds import Fsdp1, Fsdp2

STEPS_COMPARED_TOGETHER = 2
_SECONDS_WITH_NO_CHANGE, _SECONDS_WITH_A_CHANGE = 5, 60

_last_vain_wait: dict[frozenset[int], int] = {}
"""The count of reductions then. Until the next, no other unit waits again."""


def was_swapped(fix: Fix, unit: Any, kept: Kept) -> bool:
    if kept.is_swapped:
        return kept.note_a_change(fix)
    if kept.fingerprints is None:
        kept.has_run_unchecked = True
        return False
    has_changed = kept.values_have_changed(unit)
    seconds = math.inf if has_changed else _SECONDS_WITH_NO_CHANGE  # Rank 0 may be scoring the samples.
    is_in_favour = (has_changed or _holds_nothing_trained(unit, kept)) and not kept.has_lost_a_vote
    kept.is_swapped = _all_vote_for(fix, unit, kept, "swap", is_in_favour, seconds)
    if has_changed and not kept.is_swapped:
        kept.warn(fix)
        kept.has_lost_a_vote = True  # It might wait as long again, to say the same.
    return _act_on(fix, kept, is_unknown=False, has_changed=kept.is_swapped)


def _holds_nothing_trained(unit: Any, kept: Kept) -> bool:
    shards = kept.kind.shards(unit) or []
    trained = [each for each in shards if id(each) in kept.trained] or shards  # A flat shard is no parameter.
    return bool(trained) and not any(getattr(each, "_local_tensor", each).numel() for each in trained)


def compare_together(fix: Fix, unit: Any, kept: Kept) -> bool | None:
    """`None` if some rank has not come."""
    is_unknown, has_changed = kept.fingerprints is None, kept.shows_a_change(unit) or kept.values_have_changed(unit)
    seconds = _SECONDS_WITH_A_CHANGE if has_changed else _SECONDS_WITH_NO_CHANGE
    may_wait = _last_vain_wait.get(kept.members) != reductions[kept.members]
    if not _all_vote_for(fix, unit, kept, "comparison", may_wait, seconds):
        _last_vain_wait[kept.members] = reductions[kept.members]
        kept.comparisons_together_left //= 8  # So a model waits in vain four times at most.
        kept.has_run_unchecked |= has_changed
        return None
    unknown, changed, steps = Ranks.of(kept.kind.group(unit)).largest(
        [is_unknown, has_changed, kept.steps], unit.device
    )
    is_settled, kept.keeps_changing = steps >= STEPS_COMPARED_TOGETHER and not unknown, bool(changed)
    kept.comparisons_together_left = 0 if is_settled else kept.comparisons_together_left - 1
    return _act_on(fix, kept, bool(unknown), kept.keeps_changing)


def _all_vote_for(fix: Fix, unit: Any, kept: Kept, what: str, is_in_favour: bool, seconds: float) -> bool:
    topic = f"{what} {kept.number}.{reductions[kept.members]}"
    return Ranks.of(kept.kind.group(unit)).all_vote_for(fix.id, topic, is_in_favour, seconds)


def _act_on(fix: Fix, kept: Kept, is_unknown: bool, has_changed: bool) -> bool:
    if has_changed and kept.has_run_unchecked:
        kept.warn(fix)
    kept.has_run_unchecked = is_unknown and kept.kind is Fsdp2
    return kept.note_a_change(fix) if has_changed else is_unknown and kept.kind is Fsdp1
