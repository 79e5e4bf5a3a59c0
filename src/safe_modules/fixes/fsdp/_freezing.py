"""Carries what a script has frozen or thawed in a gathered FSDP2 unit over a gather that we add.

A gathered module lists its copies, so `requires_grad_` reaches those. Unpatched, that holds until FSDP itself reshards.
"""

from __future__ import annotations

from typing import Any

from safe_modules._runtime.state import Slot

_required_grad: Slot[list[tuple[bool, bool]]] = Slot("required_grad")
"""For each unit that we have resharded, until its next gather: that of each shard, and of its copy."""


def reshard(unit: Any) -> None:
    before = [(each.sharded_param.requires_grad, each.unsharded_param.requires_grad) for each in unit.fsdp_params]
    unit._to_sharded()
    _required_grad.set(unit, before)


def forget(unit: Any) -> None:
    _required_grad.pop(unit)


def apply_again(unit: Any) -> None:
    for each, (shard, copy) in zip(unit.fsdp_params, _required_grad.pop(unit) or (), strict=False):
        if each.sharded_param.requires_grad == shard != copy:
            each.unsharded_param.requires_grad_(copy)
