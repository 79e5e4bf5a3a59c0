"""Finds out how an optimizer lays out its state, without touching the optimizer or the model.

A checkpoint gives shapes and dtypes. It does not say which device a counter belongs on, how a factored
moment is sharded, or which tensor subclass holds a quantised one.
"""

from __future__ import annotations

import copy
import sys
from collections import OrderedDict, defaultdict
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from safe_modules._runtime import signals

# `step` is a scheduler's wrapper, bound to the real optimizer.
_REPLACED = ("state", "param_groups", "step", "_optimizer_step_pre_hooks", "_optimizer_step_post_hooks")


def without_accelerate(optimizer: Any) -> Optimizer:
    wrappers = sys.modules.get("accelerate.optimizer")
    while wrappers is not None and isinstance(optimizer, wrappers.AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return optimizer


def rehearse(optimizer: Optimizer, settings: dict[str, Any], parameter: Tensor) -> dict[str, Any] | None:
    """The state that a first step would create for `parameter`, or `None` if this optimizer cannot show it.

    A step may communicate, so every rank must rehearse the same parameters in the same order.
    """
    try:
        attributes = {name: _detached(value) for name, value in vars(optimizer).items() if name not in _REPLACED}
    except _Entangled:
        return None
    if "param_groups" not in vars(optimizer):
        return None
    stand_in = torch.zeros_like(parameter) if parameter.numel() else parameter.new_zeros(1)
    stand_in.requires_grad_().grad = stand_in.detach()  # The values do not matter, so one buffer serves both.
    group = {name: copy.deepcopy(value) for name, value in settings.items() if name not in ("params", "param_names")}
    double = object.__new__(type(optimizer))
    vars(double).update(
        attributes,
        state=defaultdict(dict),
        param_groups=[{**group, "params": [stand_in]}],
        _optimizer_step_pre_hooks=OrderedDict(),
        _optimizer_step_post_hooks=OrderedDict(),
    )
    device = parameter.device
    random_state = (
        torch.random.fork_rng([]) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )
    try:
        with random_state:
            double.step()
    except Exception as error:  # It wants a closure, a sparse gradient or a mode. The checkpoint's shapes must do.
        signals.pass_on(error)
        return None
    # Others may create their state only in the step that their saved settings say has passed.
    return double.state[stand_in] or ({} if type(optimizer).__module__.startswith("torch.optim") else None)


class _Entangled(Exception):
    """The optimizer holds the model or another optimizer, so a step of its double could reach the real ones."""


def _detached(value: Any) -> Any:
    if isinstance(value, Optimizer | nn.Module | nn.Parameter | MethodType):
        raise _Entangled
    if isinstance(value, dict):
        double = copy.copy(value)
        double.update({key: _detached(item) for key, item in value.items()})
        return double
    if type(value) in (list, tuple, set):
        return type(value)(map(_detached, value))
    return copy.deepcopy(value) if isinstance(value, torch.Generator) or type(value) is Tensor else value
