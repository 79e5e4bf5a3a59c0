"""Decides which of the modules that a rank runs under ZeRO-3 every other rank must run too.

A module that must be gathered needs all ranks. Any of them may run one that is whole, but a prefetch makes modules
whole too. So such a module counts only when a later gather or the backward relies on it.
Training mode and grad mode cannot decide this, since each rank may have its own.
"""

from __future__ import annotations

import sys
import weakref
from collections import deque
from typing import Any

import torch

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _order

_MOST_UNCOUNTED = 4096


class _Forward:
    """A model's latest."""

    def __init__(self) -> None:
        self.has_grad = torch.is_grad_enabled()
        self.uncounted: deque[tuple[Any, str]] = deque(maxlen=_MOST_UNCOUNTED)
        """The groups and names of the whole modules that have run since the last gather."""


_forwards: Slot[_Forward] = Slot("forward")
"""By the coordinator of the model's gathers."""

open_gathers: weakref.WeakSet[Any] = weakref.WeakSet()
"""The `GatheredParameters` blocks that this rank is in."""


def forward_begins(watcher: Fix, coordinator: Any, model: Any, module: Any) -> None:
    forward = _forwards.set(coordinator, _Forward()) if module is model else _forwards.ensure(coordinator, _Forward)
    parameters = _parameters_of(module)
    is_gathered = not all(map(_is_whole, parameters))
    if not parameters or (open_gathers and not is_gathered):
        return
    group = getattr(parameters[0], "ds_process_group", None) or torch.distributed.group.WORLD
    name = _order.zero3_name(model, module)
    if is_gathered or (module.training and (forward.has_grad or torch.is_grad_enabled())):
        _order.note(watcher, group, name, kind=_order.WITH_WHOLE_MODULES)
    if is_gathered or not all(map(_stays_whole, parameters)):
        forward.uncounted.append((group, name))


def fetch_begins(watcher: Fix, coordinator: Any, module: Any, is_backward: bool) -> None:
    """A module that was not expected has lost its prefetched parameters by now."""
    if (forward := _forwards.get(coordinator)) is None:
        return
    forward.has_grad &= not is_backward
    if forward.uncounted and (is_backward or not all(map(_is_whole, _parameters_of(module)))):
        while forward.uncounted:
            _order.note(watcher, *forward.uncounted.popleft())


def _parameters_of(module: Any) -> list[Any]:
    zero = sys.modules["deepspeed.runtime.zero.parameter_offload"]
    return list(zero.iter_params(module, recurse=zero.z3_leaf_module(module)))


def _is_whole(parameter: Any) -> bool:
    return not hasattr(parameter, "ds_status") or parameter.ds_status.name == "AVAILABLE"


def _stays_whole(parameter: Any) -> bool:
    """By itself, or for a module around this one that uses it too."""
    is_persistent = getattr(parameter, "ds_persist", True)
    return bool(is_persistent or parameter.is_external_param or parameter.ds_active_sub_modules)
