"""Gradient buffers that older releases of ZeRO overwrite, where they should be cleared or added to."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Hook, Moment, Names
from safe_modules.fixes.zero import PARAMETERS, STAGE_1_AND_2, STAGE_3

STALE = Fix(
    id="deepspeed.zero-stale-gradient",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="Under ZeRO-3, or ZeRO-2 with offload, a layer that a step skips is updated with its last gradient.",
    cause="The buffer for its share of the gradient is overwritten by the next gradient, but never cleared.",
    remedy="Pass a gradient of zero through DeepSpeed's own path, for each buffer that the step has not written.",
    relies_on=(
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "micro_step_id offload_optimizer is_gradient_accumulation_boundary reduce_and_partition_stream",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "_fill_missing_grad_partitions", new_in="0.20.2"),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "micro_step_id cpu_offload ignore_unused_parameters is_gradient_accumulation_boundary "
            "use_grad_accum_attribute gradient_accumulation_dtype",
        ),
        Names(PARAMETERS, "Init", "partition_numel?"),
    ),
    acts_together=True,
)

_MESSAGE = "gave parameters that a micro-batch skipped a gradient of zero, rather than an earlier step's"


@STALE.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.partition_grads")
def _partition_grads(
    original: Callable[..., Any], optimizer: Any, /, parameters: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.zero._gradient_buffers import at_micro_step, buffers_of, is_boundary

    buffers = buffers_of(optimizer)
    if optimizer.micro_step_id and (late := [n for n, p in enumerate(parameters) if not buffers.is_current(p)]):
        zeros = [gradients[n].new_zeros(gradients[n].shape) for n in late]
        with at_micro_step(optimizer, 0):  # Their buffers hold an earlier step's gradient, which stock would add to.
            original(optimizer, [parameters[n] for n in late], zeros, *args, **kwargs)
        STALE.repaired(_MESSAGE)
    for parameter in parameters:
        buffers.note(parameter, not optimizer.offload_optimizer or is_boundary(optimizer))
    return original(optimizer, parameters, gradients, *args, **kwargs)


@STALE.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.step")
def _step_3(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    import torch
    from deepspeed.accelerator import get_accelerator

    from safe_modules.fixes.zero._gradient_buffers import at_micro_step, buffers_of

    with buffers_of(optimizer).closing_step() as skipped:
        if skipped:
            accelerator = get_accelerator()
            with accelerator.stream(optimizer.reduce_and_partition_stream), at_micro_step(optimizer, 1):
                for parameter in skipped:
                    zeros = torch.zeros(parameter.partition_numel(), device=accelerator.current_device_name())
                    optimizer.partition_grads([parameter], [zeros])
            accelerator.synchronize()
            STALE.repaired(_MESSAGE)
    return original(optimizer, *args, **kwargs)


@STALE.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.copy_grads_in_partition", "self", "param")
def _copy_grads(original: Callable[..., None], optimizer: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    if not optimizer.cpu_offload:
        return original(optimizer, param, *args, **kwargs)
    from safe_modules.fixes.zero._gradient_buffers import at_micro_step, buffers_of, is_boundary

    buffers = buffers_of(optimizer)
    micro_step = optimizer.micro_step_id if buffers.is_current(param) else 0
    if micro_step != optimizer.micro_step_id:
        STALE.repaired(_MESSAGE)
    buffers.note(param, is_boundary(optimizer))
    with at_micro_step(optimizer, micro_step):
        original(optimizer, param, *args, **kwargs)


@STALE.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.step")
def _step_2(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not optimizer.cpu_offload or not optimizer.ignore_unused_parameters:
        return original(optimizer, *args, **kwargs)
    from deepspeed.accelerator import get_accelerator

    from safe_modules.fixes.zero._gradient_buffers import at_micro_step, buffers_of, give_zero_gradient

    with buffers_of(optimizer).closing_step() as skipped, at_micro_step(optimizer, 1):
        for parameter in skipped:
            give_zero_gradient(optimizer, parameter)
            optimizer.copy_grads_in_partition(parameter)
        if skipped:
            get_accelerator().synchronize()
            STALE.repaired(_MESSAGE)
    return original(optimizer, *args, **kwargs)


@STALE.probe
def _is_unrepaired() -> bool:
    return not hasattr(sys.modules[STAGE_3].DeepSpeedZeroOptimizer_Stage3, "_fill_missing_grad_partitions")


OFFLOAD = Fix(
    id="deepspeed.zero-offload-accumulation",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="ZeRO-2 with an offloaded optimizer trains on the first and last micro-batch of each step, and no other.",
    cause="The running sum of the gradients is stored on the host only in the first micro-step.",
    remedy="Store it after every micro-step but the last.",
    relies_on=(
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "micro_step_id is_gradient_accumulation_boundary"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "_get_cpu_offload_accumulator_slice", new_in="0.20.2"),
    ),
)


@OFFLOAD.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.async_accumulate_grad_in_cpu_via_gpu", "self", "param")
def _accumulate(original: Callable[..., None], optimizer: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.zero._gradient_buffers import at_micro_step, is_boundary

    original(optimizer, param, *args, **kwargs)
    if optimizer.micro_step_id > 0 and not is_boundary(optimizer):
        with no_way_back(), at_micro_step(optimizer, 0):
            original(optimizer, param, *args, **kwargs)  # Stores the sum that the first call left in the gradient.
        OFFLOAD.repaired("kept a micro-batch's gradient, which ZeRO with offload drops unless it is the first or last")


@OFFLOAD.probe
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
        _offload_gradient_safety_enabled=False,
        _record_offload_copy=lambda: None,
    )
    stock.async_accumulate_grad_in_cpu_via_gpu(optimizer, gradient)
    return stored.item() == 1


ACCUMULATION = Fix(
    id="deepspeed.zero-accumulation",
    kinds=("repairs",),
    added_in="0.3.0",
    changes_results=True,
    symptom="ZeRO-2 with gradient accumulation trains on the last micro-batch of each step, and no other.",
    cause="It adds to the running sum only if another list, which is filled after the last micro-batch, is not empty.",
    remedy="Make that list look filled while ZeRO asks it, if there is a running sum.",
    links=("https://github.com/huggingface/accelerate/issues/3877",),
    only_where_targets_exist=True,
)


def _add_to_the_sum(
    on_repair: Callable[[], None], original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any
) -> Any:
    sums, asked, has_sum = optimizer.all_grad_tensors, optimizer.averaged_gradients, [None]
    groups = [group for group in sums if sums[group] is not None and asked.get(group) is None]
    if optimizer.cpu_offload or not groups:
        return original(optimizer, *args, **kwargs)
    asked.update(dict.fromkeys(groups, has_sum))
    on_repair()
    try:
        return original(optimizer, *args, **kwargs)
    finally:
        asked.update({group: None for group in groups if asked[group] is has_sum})


a_micro_batch_would_be_lost = Moment(
    (
        Hook(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue",
            _add_to_the_sum,
            new_in="0.17.6",
            gone_in="0.18.3",
            only_in_range=True,
        ),
    ),
    (
        Names(
            STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "all_grad_tensors averaged_gradients cpu_offload", new_in="0.17.6"
        ),
    ),
)
"""`listener()`. The moment itself keeps it, for any fix that needs a second pass to add to the first."""


@ACCUMULATION.on(a_micro_batch_would_be_lost)
def _report() -> None:
    ACCUMULATION.repaired("kept the gradients of a step's earlier micro-batches, which this release of ZeRO-2 drops")
