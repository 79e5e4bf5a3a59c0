from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import STAGE_1_AND_2

FIX = Fix(
    id="deepspeed.zero-offload-accumulation",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="ZeRO-2 with an offloaded optimizer trains on the first and last micro-batch of each step, and no other.",
    cause="The running sum of the gradients is stored on the host only in the first micro-step.",
    remedy="Store it after every micro-step but the last.",
    affected="deepspeed 0.17.2; not 0.20.3",
    relies_on=(
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "micro_step_id is_gradient_accumulation_boundary"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "_get_cpu_offload_accumulator_slice", new_in="0.20.3"),
    ),
    no_diff_because="DeepSpeed has repaired it.",
)


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.async_accumulate_grad_in_cpu_via_gpu", "self", "param")
def _accumulate(original: Callable[..., None], optimizer: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules._deepspeed.skipped_layers import at_micro_step, is_boundary

    original(optimizer, param, *args, **kwargs)
    if optimizer.micro_step_id > 0 and not is_boundary(optimizer):
        with no_way_back(), at_micro_step(optimizer, 0):
            original(optimizer, param, *args, **kwargs)  # Stores the sum that the first call left in the gradient.
        FIX.repaired("kept a micro-batch's gradient, which ZeRO with offload drops unless it is the first or last")


@FIX.probe
def _loses_the_sum() -> bool:
    """Accumulates 1 onto 1 in a stand-in for the optimizer."""
    from types import SimpleNamespace

    import torch

    stock = sys.modules[STAGE_1_AND_2].DeepSpeedZeroOptimizer
    if hasattr(stock, "_get_cpu_offload_accumulator_slice"):  # It came with the rewrite that always stores the sum.
        return False
    gradient, stored = torch.ones(1, device="cpu"), torch.ones(1, device="cpu")
    optimizer = SimpleNamespace(
        get_param_id=lambda _: 0,
        get_param_gradient_attribute=lambda _: gradient,
        grad_position={0: [0, 0, 0, 1]},
        temp_grad_buffer_for_gpu_offload=torch.empty_like(gradient),
        accumulated_grads_in_cpu={0: stored},
        fp16_master_weights_and_gradients=False,
        low_precision_master_weights_and_grads=False,
        micro_step_id=1,
    )
    stock.async_accumulate_grad_in_cpu_via_gpu(optimizer, gradient)
    return stored.item() == 1
