"""Carries what a script has done to a gathered FSDP2 unit over a gather that we add.

A gathered module lists its copies. A script that freezes, thaws or writes its parameters reaches those, and unpatched
that holds until FSDP itself reshards the unit.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from safe_modules._runtime.state import Slot


class _Edit(NamedTuple):
    shard_required_grad: bool
    copy_required_grad: bool
    values: Tensor | None


_edits: Slot[list[_Edit]] = Slot("edits")
"""For each unit that we have resharded, until its next gather: one for each parameter."""


def read(unit: Any, written: set[int]) -> list[_Edit]:
    """`written` has the positions of the copies whose values are to be kept."""
    return [
        _Edit(
            each.sharded_param.requires_grad,
            each.unsharded_param.requires_grad,
            each.unsharded_param.detach().clone() if position in written else None,
        )
        for position, each in enumerate(unit.fsdp_params)
    ]


def keep(unit: Any, edits: list[_Edit]) -> None:
    _edits.set(unit, edits)


def forget(unit: Any) -> None:
    _edits.pop(unit)


def make_again(unit: Any) -> None:
    for each, edit in zip(unit.fsdp_params, _edits.pop(unit) or (), strict=False):
        if each.sharded_param.requires_grad == edit.shard_required_grad != edit.copy_required_grad:
            each.unsharded_param.requires_grad_(edit.copy_required_grad)
        if edit.values is not None:
            with torch.no_grad():
                each.unsharded_param.data.copy_(edit.values)
