"""Finds the parameters that some optimizer in this process updates."""

from __future__ import annotations

import gc
from typing import Any

from deepspeed.runtime.base_optimizer import DeepSpeedOptimizer
from torch.optim import Optimizer


def owned_parameters(engine: Any) -> set[int]:
    """Their ids. Call it rarely.

    Nothing links a parameter to its optimizers, and they may be older than `patch_all()`, so this walks the heap.
    """
    optimizers = [value for value in gc.get_objects() if issubclass(type(value), Optimizer | DeepSpeedOptimizer)]
    owned: set[int] = set()
    for attributes in map(vars, filter(None, [*optimizers, engine.optimizer])):
        groups = [group["params"] for group in attributes.get("param_groups", ())]
        for name in ("bit16_groups", "fp16_groups", "bf16_groups"):  # What DeepSpeed's wrappers have flattened.
            groups += attributes.get(name, ())
        owned.update(id(parameter) for group in groups for parameter in group)
    return owned
