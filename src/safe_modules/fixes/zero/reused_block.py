from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced
from safe_modules._runtime.functions import untraced_itself
from safe_modules._runtime.state import Attachment
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import UNTRACED
from safe_modules.fixes.zero import STAGE_1_AND_2, STAGE_3
from safe_modules.fixes.zero.skipped_layers import a_micro_batch_would_be_lost

FIX = Fix(
    id="deepspeed.zero-reused-block",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        'Under ZeRO-2 or ZeRO-3, a block that runs twice under reentrant checkpointing raises "has already been '
        'reduced", or a bare AssertionError. ZeRO-3 in DeepSpeed 0.17 may silently keep only the later gradient.'
    ),
    cause="Each checkpoint has a backward of its own, so the block's gradient arrives twice, and ZeRO expects it once.",
    remedy="Keep the later gradient out of ZeRO's buffers, reduce it apart, and add it to the first.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/988",
        "https://github.com/deepspeedai/DeepSpeed/issues/2103",
        "https://github.com/huggingface/transformers/issues/18330",
    ),
    log_lines=("has already been reduced", "assert len(set(p.ds_id for p in params_in_bucket))"),
    relies_on=(
        UNTRACED,
        Names("torch", "_C", "_current_graph_task_id"),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "bit16_groups partition_gradients ipg_buckets params_already_reduced get_param_id cpu_offload "
            "grad_position? single_partition_of_fp32_groups copy_grads_in_partition micro_step_id "
            "is_gradient_accumulation_boundary",
        ),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "_offload_accumulated_param_ids?", new_in="0.19.6"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "all_grad_tensors", new_in="0.17.6"),
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "fp16_groups ipg_buckets micro_step_id _DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "_offload_boundary_param_ids", new_in="0.19.6"),
    ),
    acts_together=True,
)

_repeats: Attachment[Any] = Attachment("repeats")


def _report() -> None:
    FIX.repaired("added up the gradients of a block that ran more than once under reentrant checkpointing")


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.__init__")
def _init_2(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.zero._repeats import Stage2

    original(optimizer, *args, **kwargs)
    if optimizer.partition_gradients and not getattr(optimizer, "zenflow", False):
        _repeats.set(optimizer, Stage2(optimizer, _report))


@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.__init__")
def _init_3(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.zero._repeats import Stage3

    original(optimizer, *args, **kwargs)
    _repeats.set(optimizer, Stage3(optimizer, _report))


@FIX.wraps("torch.autograd.graph", "_engine_run_backward", prepare=untraced_itself)
def _run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and sys.modules["torch"]._C._current_graph_task_id() != -1:
        for _, repeats in _repeats.items():
            repeats.watch()
    return original(*args, **kwargs)


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.process_gradients", "self", "param")
def _process(original: Callable[..., None], optimizer: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    if (repeats := _repeats.get(optimizer)) is None or not repeats.put_aside(param):
        original(optimizer, param, *args, **kwargs)


FIX.on(a_micro_batch_would_be_lost)(lambda: None)  # First, so that it is inside the wrapper below.


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue")
def _epilogue_2(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if (repeats := _repeats.get(optimizer)) is None:
        return original(optimizer, *args, **kwargs)
    repeats.finish(lambda: original(optimizer, *args, **kwargs))


@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.partition_grads")
def _partition_grads(
    original: Callable[..., Any], optimizer: Any, /, parameters: Any, gradients: Any, *args: Any, **kwargs: Any
) -> Any:
    if (repeats := _repeats.get(optimizer)) is None or not repeats.overwrites or optimizer.micro_step_id:
        return original(optimizer, parameters, gradients, *args, **kwargs)
    return repeats.partition(lambda *some: original(optimizer, *some, *args, **kwargs), parameters, gradients)


@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.zero_grad")
@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._pre_step")
def _first_micro_step_begins(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if (repeats := _repeats.get(optimizer)) is not None:
        repeats.written.clear()
    original(optimizer, *args, **kwargs)
