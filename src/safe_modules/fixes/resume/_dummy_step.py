"""Takes back the step with which torch makes a new optimizer create its state.

The state stays, at the values that it has before any step. A checkpoint needs it to load on stock torch, and
a load that fills the tensors in place needs them to be the optimizer's own.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from safe_modules.checkpoint._rehearsal import without_accelerate


@torch.no_grad()
def create_initial_state(optimizer: Optimizer, dummy_step: Callable[[Optimizer], None]) -> None:
    """Run `dummy_step` on an optimizer with no state, and undo its effects."""
    optimizer = without_accelerate(optimizer)
    settings = [dict(group) for group in optimizer.param_groups]
    for group in optimizer.param_groups:
        if isinstance(group.get("weight_decay"), float):
            group["weight_decay"] = 0.0  # Coupled decay would reach the moments even at a learning rate of zero.
    try:
        dummy_step(optimizer)
    finally:
        for group, before in zip(optimizer.param_groups, settings, strict=True):
            group.update(before)
    algorithm = next(kind for kind in type(optimizer).__mro__ if "step" in vars(kind))
    is_torchs = algorithm.__module__.startswith("torch.optim.")
    for group, before in zip(optimizer.param_groups, settings, strict=True):
        if "step" in group and "step" not in before:  # Fused optimizers count for the whole group.
            group["step"] -= 1
        for state in filter(None, map(optimizer.state.get, group["params"])):
            for name in state if is_torchs else ():
                _reset(state, name, _initial_value(name, group))
            if not is_torchs and isinstance(state.get("step"), Tensor | int | float):  # It may count from one.
                state["step"] = state["step"] - 1


def forgive_own_undoing(optimizer: Optimizer) -> None:
    """A script may take the dummy step off the count as well."""
    for state in optimizer.state.values():
        if isinstance(state, dict) and isinstance(count := state.get("step"), Tensor | int | float):
            state["step"] = count.clamp_(min=0) if isinstance(count, Tensor) else max(count, 0)


def _initial_value(name: str, group: dict[str, Any]) -> float:
    if name in ("eta", "step_size"):  # ASGD and Rprop.
        return float(group["lr"])
    if name == "sum":  # Adagrad.
        return group["initial_accumulator_value"]
    return 1 if name in ("mu", "mu_product") else 0  # ASGD and NAdam.


def _reset(entries: dict[str, Any], name: str, value: float) -> None:
    if isinstance(entries[name], Tensor):
        entries[name].fill_(value)
    elif isinstance(entries[name], int | float):
        entries[name] = type(entries[name])(value)


def would_differ_after_a_step(optimizer: Optimizer) -> bool:
    """Whether a step on zero gradients leaves a trace in this optimizer's state."""
    return any(
        "step" in state or "step" in group or group.get("weight_decay")
        for group in optimizer.param_groups
        # A rank of FSDP1 may hold no element of any trained parameter, and so never have state.
        for state in (optimizer.state.get(parameter) for parameter in group["params"] if parameter.numel())
        if state
    )


def has_no_initial_state(optimizer: Optimizer) -> bool:
    """SGD leaves its first gradient undampened only while it has no buffer, so no buffer stands for that."""
    return bool(optimizer.state) and any(g.get("momentum") and g.get("dampening") for g in optimizer.param_groups)


@contextlib.contextmanager
def gradients_hidden(optimizer: Optimizer) -> Iterator[None]:
    gradients = {p: p.grad for group in optimizer.param_groups for p in group["params"] if p.grad is not None}
    for parameter in gradients:
        parameter.grad = None
    try:
        yield
    finally:
        for parameter, gradient in gradients.items():
            parameter.grad = gradient
