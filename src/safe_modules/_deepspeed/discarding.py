"""Clears the gradients that ZeRO has moved out of `.grad`."""

from __future__ import annotations

from typing import Any

import torch
from deepspeed.runtime.bf16_optimizer import BF16_Optimizer
from deepspeed.runtime.zero.stage3 import DeepSpeedZeroOptimizer_Stage3
from deepspeed.runtime.zero.stage_1_and_2 import INITIAL_MICRO_STEP_ID, DeepSpeedZeroOptimizer

from safe_modules._deepspeed.skipped_layers import buffers_of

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
    return bool(buffers)
