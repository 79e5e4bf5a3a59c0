"""Decides which of the modules that a rank runs under ZeRO-3 every other rank must run too.

Any ranks may run a module whose parameters are whole. But a prefetch makes them whole too, and then the next gathers
count on that module. So it binds the ranks inside a forward of the model that has already communicated. Training mode
and grad mode cannot decide this, since each rank may have its own.
"""

from __future__ import annotations

import sys
import weakref
from typing import Any, NamedTuple

import torch

from safe_modules._probes import models
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _order


class _Forward(NamedTuple):
    """Of a whole model, as it began."""

    group: Any
    collectives: int | None
    has_grad: bool

    @property
    def has_communicated(self) -> bool:
        return models.collective_count(self.group) != self.collectives


_under_way: Slot[_Forward] = Slot("forward")

open_gathers: weakref.WeakSet[Any] = weakref.WeakSet()
"""The `GatheredParameters` blocks that this rank is in."""


def forward_begins(watcher: Fix, model: Any, module: Any) -> None:
    if module is model:
        group = _group_of(next(model.parameters(), None))
        _under_way.set(model, _Forward(group, models.collective_count(group), torch.is_grad_enabled()))
    zero = sys.modules["deepspeed.runtime.zero.parameter_offload"]
    if not (parameters := list(zero.iter_params(module, recurse=zero.z3_leaf_module(module)))):
        return
    forward = _under_way.get(model)
    all_are_here = forward is not None and not open_gathers and forward.has_communicated
    is_binding = not all(map(_is_whole, parameters)) or (all_are_here and not all(map(_is_persistent, parameters)))
    has_grad = torch.is_grad_enabled() or (forward is not None and forward.has_grad)
    if is_binding or all_are_here or (module.training and has_grad and not open_gathers):
        group, name = _group_of(parameters[0]), _order.zero3_name(model, module)
        _order.note(watcher, group, name, kind=_order.WITH_PERSISTENT)
        if is_binding:
            _order.note(watcher, group, name)


def forward_ends(model: Any) -> None:
    _under_way.pop(model)


def _group_of(parameter: Any) -> Any:
    return getattr(parameter, "ds_process_group", None) or torch.distributed.group.WORLD


def _is_whole(parameter: Any) -> bool:
    return not hasattr(parameter, "ds_status") or parameter.ds_status.name == "AVAILABLE"


def _is_persistent(parameter: Any) -> bool:
    return getattr(parameter, "ds_persist", True)
