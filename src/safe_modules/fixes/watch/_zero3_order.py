"""Decides which of the modules that a rank runs under ZeRO-3 every other rank must run too.

Those are the ones that it has to gather, and those whose gradients it reduces. Any rank may run a module that is whole,
as a prefetched one is, in a training mode and a grad mode of its own. So such forwards prove nothing. They are kept as
the way to the next module that counts, and show where two ranks that differ there went apart.
"""

from __future__ import annotations

import collections
import sys
import weakref
from typing import Any

import torch

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _order

_LONGEST_WAY = 4096


class _Forward:
    """A model's latest."""

    def __init__(self) -> None:
        self.has_grad = torch.is_grad_enabled()
        self.way: collections.deque[str] = collections.deque(maxlen=_LONGEST_WAY)
        self._has_turned = False

    def counts_the_backward_of(self, parameters: list[Any]) -> bool:
        """The first frozen module counts too, or a backward that trains only small adapters would leave no mark."""
        if all(map(_stays_whole, parameters)):
            return False
        is_first, self._has_turned = not self._has_turned, True
        return is_first or any(each.requires_grad for each in parameters)


_forwards: Slot[_Forward] = Slot("forward")
"""By the coordinator of the model's gathers."""

open_gathers: weakref.WeakSet[Any] = weakref.WeakSet()
"""The `GatheredParameters` blocks that this rank is in."""


def forward_begins(coordinator: Any, model: Any, module: Any) -> None:
    _order.name_modules(model, module)
    if module is model:
        _forwards.set(coordinator, _Forward())


def fetch_begins(watcher: Fix, coordinator: Any, module: Any, is_backward: bool) -> None:
    """A module that DeepSpeed did not expect has lost its prefetched parameters by now."""
    zero = sys.modules["deepspeed.runtime.zero.parameter_offload"]
    parameters = list(zero.iter_params(module, recurse=zero.z3_leaf_module(module)))
    is_gathered = any(map(_must_be_gathered, parameters))
    if not parameters or (open_gathers and not is_gathered):
        return
    group = getattr(parameters[0], "ds_process_group", None) or torch.distributed.group.WORLD
    forward, name = _forwards.ensure(coordinator, _Forward), _order.zero3_name(module)
    if is_backward:
        forward.has_grad = False
    elif is_gathered or (module.training and (forward.has_grad or torch.is_grad_enabled())):
        _order.note(watcher, group, name, kind=_order.WITH_WHOLE_MODULES)
    if (is_backward and forward.counts_the_backward_of(parameters)) or is_gathered:
        _order.note(watcher, group, name, is_backward, way=tuple(forward.way))
        forward.way.clear()
    elif not is_backward:
        forward.way.append(name)


def _must_be_gathered(parameter: Any) -> bool:
    return hasattr(parameter, "ds_status") and parameter.ds_status.name == "NOT_AVAILABLE"


def _stays_whole(parameter: Any) -> bool:
    """By itself, or for a module around this one that uses it too."""
    is_persistent = getattr(parameter, "ds_persist", True)
    return bool(is_persistent or parameter.is_external_param or parameter.ds_active_sub_modules)
