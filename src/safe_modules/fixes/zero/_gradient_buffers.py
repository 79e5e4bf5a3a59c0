"""The buffers into which ZeRO moves gradients: which of them belong to the current step, and how to clear them."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, DeepSpeedZeroOptimizer

from safe_modules._runtime.state import Attachment


class Buffers:
    def __init__(self) -> None:
        self._holding: dict[int, Any] = {}
        self._current: set[int] = set()
        self._complete: set[int] = set()

    def is_current(self, parameter: Any) -> bool:
        return id(parameter) in self._current

    def note(self, parameter: Any, is_complete: bool) -> None:
        """`is_complete`: the optimizer would see the gradient as it is now."""
        self._holding[id(parameter)] = parameter
        self._current.add(id(parameter))
        if is_complete:
            self._complete.add(id(parameter))

    def discard(self) -> None:
        """What the buffers hold no longer belongs to the current step."""
        self._current.clear()
        self._complete.clear()

    @contextlib.contextmanager
    def closing_step(self) -> Iterator[list[Any]]:
        """Yields the parameters for which the optimizer would see an older step's gradient, or none of this one's."""
        used = {key: parameter for key, parameter in self._holding.items() if key in self._current}
        yield [parameter for key, parameter in self._holding.items() if key not in self._complete]
        self._holding = used
        self.discard()


_buffers: Attachment[Buffers] = Attachment("buffers")


def buffers_of(optimizer: Any) -> Buffers:
    return _buffers.ensure(optimizer, Buffers)


def is_boundary(optimizer: Any) -> bool:
    boundary = optimizer.is_gradient_accumulation_boundary
    return boundary() if callable(boundary) else boundary


@contextlib.contextmanager
def at_micro_step(optimizer: Any, number: int) -> Iterator[None]:
    """Stock overwrites a buffer in micro-step 0, and adds to it in any other."""
    actual, optimizer.micro_step_id = optimizer.micro_step_id, number
    try:
        yield
    finally:
        optimizer.micro_step_id = actual


def give_zero_gradient(optimizer: Any, parameter: Any) -> None:
    """Where ZeRO-1 and ZeRO-2 look for it."""
    if optimizer.use_grad_accum_attribute:
        parameter.grad_accum = torch.zeros_like(parameter, dtype=optimizer.gradient_accumulation_dtype)
    else:
        parameter.grad = torch.zeros_like(parameter)


OPTIMIZERS = DeepSpeedZeroOptimizer, DeepSpeedZeroOptimizer_Stage3, BF16_Optimizer


@torch.no_grad()
def discard(optimizer: Any) -> bool:
    """Returns whether there was more to clear than `.grad`."""
    if isinstance(optimizer, BF16_Optimizer):
        optimizer.clear_hp_grads()
        return True
    buffers_of(optimizer).discard()
    if isinstance(optimizer, DeepSpeedZeroOptimizer):
        return _discard_in_stages_1_and_2(optimizer)
    optimizer.zero_grad()  # In this stage it starts the step afresh.
    optimizer.grad_partitions_flat_buffer.zero_()
    return True


def _discard_in_stages_1_and_2(optimizer: Any) -> bool:
    optimizer.micro_step_id = INITIAL_MICRO_STEP_ID
    lists = [*optimizer.averaged_gradients.values(), *getattr(optimizer, "all_grad_tensors", {}).values()]
    buffers = [each for gradients in lists for each in gradients or ()]
    buffers += [
        p.grad_accum for group in optimizer.bit16_groups for p in group if getattr(p, "grad_accum", None) is not None
    ]
    if optimizer.cpu_offload:
        optimizer.reset_cpu_buffers()
        buffers += [each.grad for each in optimizer.single_partition_of_fp32_groups if each.grad is not None]
        for name in (
            "_offload_accumulated_param_ids",
            "_offload_partition_only_param_ids",
            "_offload_unpublished_param_ids",
        ):
            getattr(optimizer, name, set()).clear()
    for buffer in buffers:
        buffer.zero_()
    if hasattr(optimizer, "all_grad_tensors") and not hasattr(optimizer, "setup_buckets"):
        optimizer.averaged_gradients.clear()  # From 0.17.6 to 0.18.2, a backward raises if it finds a finished sum.
    return bool(buffers)
