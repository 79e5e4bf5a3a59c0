"""Knows which units a forward has left gathered, and whether their shards have changed since.

To reshard after every forward that has no backward would make generation and frozen models gather again and again, and
would hang ranks that run such a model alone. So it takes evidence that all ranks have:

- An optimizer that holds its parameters has stepped, or a change in place has raised a version counter.
- One through `.data`, or a foreach on DTensors, shows only in the values. After 1, 2, 4 and so on steps, the ranks
  compare fingerprints of their shards with earlier ones. They tell each other only in the first two looks, and only in
  a forward that communicates anyway. Otherwise each warns, since a rank that has skipped a step alone counts otherwise.

A unit that has been seen to change is resharded after every step from then on.
"""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

from safe_modules._probes import fingerprints
from safe_modules._probes.models import is_dtensor
from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix

_JOINT_LOOKS, _MOST_STEPS_BETWEEN_LOOKS = 2, 512


class Fsdp1:
    """What is done to a `FlatParamHandle`."""

    CURE = "Update the parameters themselves, in place under torch.no_grad(), and not their .data."

    @staticmethod
    def group(handle: Any) -> Any:
        return handle.process_group

    @staticmethod
    def is_gathered(handle: Any) -> bool:
        # Inside `summon_full_params`, or while its views are skipped, an update goes to the gathered copy.
        shows_shards = handle.is_sharded(handle.flat_param) and not handle._skipped_use_sharded_views
        return shows_shards and not handle.needs_unshard()

    @staticmethod
    def shards(handle: Any) -> list[Tensor]:
        return [handle.flat_param._local_shard]

    @staticmethod
    def holders(handle: Any) -> list[Tensor]:
        return [handle.flat_param, handle.flat_param._local_shard, *(handle.flat_param._params or ())]

    @staticmethod
    def reshard(handle: Any) -> None:
        handle._free_unsharded_flat_param()


class Fsdp2:
    """What is done to an `FSDPParamGroup`."""

    CURE = "Call reshard() on that module before you update it."

    @staticmethod
    def group(unit: Any) -> Any:
        return getattr(unit.mesh_info, "shard_process_group", None)

    @staticmethod
    def is_gathered(unit: Any) -> bool:
        return not unit.is_sharded and unit._all_gather_result is None and unit._training_state.name == "IDLE"

    @staticmethod
    def shards(unit: Any) -> list[Tensor]:
        return [each.sharded_param for each in unit.fsdp_params]

    @staticmethod
    def holders(unit: Any) -> list[Tensor]:
        shards = Fsdp2.shards(unit)
        return [*shards, *(getattr(each, "_local_tensor", each) for each in shards)]

    @staticmethod
    def reshard(unit: Any) -> None:
        unit._to_sharded()


class _Kept:
    """A unit that stays gathered after its forward."""

    def __init__(self, kind: Any) -> None:
        self.kind = kind
        self.versions: list[int] | None = None
        self.awaits_backward = self.is_the_scripts_choice = self.communicates = False
        self.keeps_changing = self.is_due = self.script_reshards = False
        self.steps, self.next_look, self.looks = 0, 1, 0
        self.hooks: list[Any] = []
        """While it is resharded in case the script lists its parameters: they gather it for a layer called alone."""

        self.fingerprints: list[Tensor] | None = None


_kept: Slot[_Kept] = Slot("kept")
_trained: Slot[set[int]] = Slot("trained")
"""For each optimizer: the ids of its sharded parameters."""


def note_forward(unit: Any) -> None:
    if (kept := _kept.get(unit)) is not None:
        kept.versions = _versions(unit, kept)


def note_up_to_date(unit: Any, by_the_script: bool = False) -> None:
    """The gathered copy and the shards have just been made equal."""
    if (kept := _kept.get(unit)) is not None:
        kept.versions, kept.fingerprints, kept.is_the_scripts_choice = _versions(unit, kept), None, by_the_script


def note_scripts_unshard(unit: Any) -> None:
    if (kept := _kept.get(unit)) is not None:
        kept.is_the_scripts_choice = True


def note_scripts_reshard(unit: Any) -> None:
    if (kept := _kept.get(unit)) is not None:
        kept.script_reshards = True


def before_forward(fix: Fix, kind: Any, units: list[Any], communicates: bool) -> None:
    for unit in (each for each in units if kind.group(each) is not None):
        if (kept := _kept.get(unit)) is None:
            kept = _kept.set(unit, _Kept(kind))
            Ranks.of(kind.group(unit)).announce(fix.id)
        kept.communicates = communicates
        kept.awaits_backward = torch.is_grad_enabled() and any(each.requires_grad for each in kind.holders(unit))
        if kind.is_gathered(unit) and kept.versions not in (None, _versions(unit, kept)):
            _follow_from_now_on(fix, unit, kept)
        elif (
            kept.is_due
            and not kept.script_reshards
            and (kind.is_gathered(unit) or kept.hooks)
            and not fingerprints.is_capturing()
        ):
            _look(fix, unit, kept)
        kept.is_due = False
        _remove_hooks(kept)
        if not kind.is_gathered(unit):
            kept.fingerprints = None


def after_step(fix: Fix, optimizer: Any) -> None:
    """Only a sharded optimizer's steps count. Any other may be one rank's own."""
    if _kept.is_empty() or not (trained := _trained.ensure(optimizer, lambda: _shards_of(optimizer))):
        return
    for unit, kept in _kept.items():
        if (
            kept.awaits_backward
            or kept.is_the_scripts_choice
            or kept.versions is None
            or not kept.kind.is_gathered(unit)
        ):
            continue
        if kept.keeps_changing:
            kept.kind.reshard(unit)
        # A fused step raises no counter, and nor does any on a rank whose shard has no gradient.
        elif any(id(each) in trained and each.requires_grad for each in kept.kind.holders(unit)):
            _follow_from_now_on(fix, unit, kept)
        # A graph with collectives is captured by all ranks, whereas a mode may be one rank's own.
        elif not kept.script_reshards and not fingerprints.is_capturing():
            kept.steps += 1
            if kept.steps >= kept.next_look or kept.looks < _JOINT_LOOKS:
                kept.is_due, kept.next_look = True, min(2 * kept.steps, kept.steps + _MOST_STEPS_BETWEEN_LOOKS)
            kept.fingerprints = _fingerprints(unit, kept) if kept.fingerprints is None else kept.fingerprints
            if kept.steps == 1 and kept.kind is Fsdp2 and kept.communicates and _all_have(fix, unit, kept):
                _show_shards(unit, kept)


def _show_shards(unit: Any, kept: _Kept) -> None:
    """An FSDP2 module shows the gathered copies, and a script that is about to update a teacher may list them."""

    def gather(*_: Any) -> None:
        _remove_hooks(kept)
        if unit.is_sharded:
            unit.unshard()
            unit.wait_for_unshard()

    Fsdp2.reshard(unit)
    layers = {each._module_info.module for each in unit.fsdp_params}
    kept.hooks = [each.register_forward_pre_hook(gather) for each in layers]


def _remove_hooks(kept: _Kept) -> None:
    while kept.hooks:
        kept.hooks.pop().remove()


def _shards_of(optimizer: Any) -> set[int]:
    parameters = (each for group in optimizer.param_groups for each in group["params"])
    return {id(each) for each in parameters if is_dtensor(each) or _is_fsdp_flattened(each)}


def _versions(unit: Any, kept: _Kept) -> list[int]:
    return [0 if each.is_inference() else each._version for each in kept.kind.holders(unit)]


def _fingerprints(unit: Any, kept: _Kept) -> list[Tensor] | None:
    if not fingerprints.may_look():
        return None
    with fingerprints.looking():
        readable = (each for each in map(fingerprints.plain_values, kept.kind.shards(unit)) if each is not None)
        return list(map(fingerprints.fingerprint, readable))


def _all_have(fix: Fix, unit: Any, kept: _Kept) -> bool:
    return Ranks.of(kept.kind.group(unit)).all_have(fix.id, have_met=True)


def _look(fix: Fix, unit: Any, kept: _Kept) -> None:
    """It waits for the device."""
    kept.looks += 1
    before, now = kept.fingerprints, _fingerprints(unit, kept)
    has_changed = before is not None and now is not None and [x.item() for x in before] != [x.item() for x in now]
    if kept.looks <= _JOINT_LOOKS and kept.communicates and _all_have(fix, unit, kept):
        if Ranks.of(kept.kind.group(unit)).largest([has_changed])[0]:
            _follow_from_now_on(fix, unit, kept)
    elif has_changed:
        fix.warn(
            "a unit's shards have changed while it was still gathered from an earlier forward that had no backward, "
            f"so it runs on its old weights. {kept.kind.CURE}"
        )


def _follow_from_now_on(fix: Fix, unit: Any, kept: _Kept) -> None:
    if _all_have(fix, unit, kept):
        kept.keeps_changing = True
        if kept.kind.is_gathered(unit):
            kept.kind.reshard(unit)
        fix.repaired("resharded a unit that a forward had left gathered, so that it sees the updates of its shards")
