from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes.deepspeed import STAGE_1_AND_2

ID = "deepspeed.zero-offload-accumulation"
_TARGET = "async_accumulate_grad_in_cpu_via_gpu"


def _accumulate(original: Callable[..., None], optimizer: Any, /, param: Any) -> None:
    from safe_modules._deepspeed.skipped_layers import at_micro_step, is_boundary

    original(optimizer, param)
    if optimizer.micro_step_id > 0 and not is_boundary(optimizer):
        with at_micro_step(optimizer, 0):
            original(optimizer, param)  # Stores the sum that the first call left in the gradient.
        fire(ID, "kept the gradient of a micro-batch between the first and the last")


def _loses_the_sum() -> bool:
    """Accumulates 1 onto 1 in a stand-in for the optimizer."""
    from types import SimpleNamespace

    import torch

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
    try:
        getattr(sys.modules[STAGE_1_AND_2].DeepSpeedZeroOptimizer, _TARGET)(optimizer, gradient)
    except AttributeError:  # It has been rewritten since.
        return False
    return stored.item() == 1


FIX = Fix(
    id=ID,
    symptom="ZeRO-2 with an offloaded optimizer trains on the first and last micro-batch of each step, and no other.",
    cause="The running sum of the gradients is stored on the host only in the first micro-step.",
    remedy="Store it after every micro-step but the last.",
    affected="deepspeed 0.17.2; not 0.20.3",
    links=(),
    hooks=(Hook(STAGE_1_AND_2, f"DeepSpeedZeroOptimizer.{_TARGET}", _accumulate, ("self", "param")),),
    is_needed=_loses_the_sum,
    no_diff_because="DeepSpeed has repaired it.",
)
