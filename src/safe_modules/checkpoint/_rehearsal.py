"""Finds out how an optimizer lays out its state, without touching the optimizer or the model.

A checkpoint gives shapes and dtypes. It does not say which device a counter belongs on, how a factored
moment is sharded, or which tensor subclass holds a quantised one.
"""

from __future__ import annotations

import copy
from collections import OrderedDict, defaultdict
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer


def rehearse(optimizer: Optimizer, settings: dict[str, Any], parameter: Tensor) -> dict[str, Any] | None:
    """The state that a first step would create for `parameter`, or `None` if this optimizer cannot show it.

    A step may communicate, so every rank must rehearse the same parameters in the same order.
    """
    attributes = vars(optimizer)
    if "param_groups" not in attributes or any(isinstance(value, Optimizer) for value in attributes.values()):
        return None  # It would pass the step on to the real optimizer inside it.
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
    vars(double).pop("step", None)  # A scheduler's wrapper, bound to the real optimizer.
    device = parameter.device
    random_state = (
        torch.random.fork_rng([]) if device.type == "cpu" else torch.random.fork_rng([device], device_type=device.type)
    )
    try:
        with random_state:
            double.step()
    except Exception:  # It wants a closure, a sparse gradient or a mode. The checkpoint's shapes must do.
        return None
    return double.state[stand_in]
