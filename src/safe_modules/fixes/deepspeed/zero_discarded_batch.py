from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes.deepspeed import BF16, ENGINE, STAGE_1_AND_2, STAGE_3

FIX = Fix(
    id="deepspeed.zero-discarded-batch",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO, a batch that the script discards with zero_grad() is trained on all the same.",
    cause="By then the gradient is in ZeRO's own buffers, and zero_grad() clears only the parameters' .grad.",
    remedy="Clear those buffers too, if no engine.step() has followed the last backward.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/6554",
        "https://github.com/deepspeedai/DeepSpeed/issues/7352",
    ),
    relies_on=(
        Names(ENGINE, "DeepSpeedEngine", "_is_gradient_accumulation_boundary pipeline_parallelism"),
        Names(STAGE_1_AND_2, "", "INITIAL_MICRO_STEP_ID"),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "micro_step_id averaged_gradients bit16_groups cpu_offload reset_cpu_buffers "
            "single_partition_of_fp32_groups",
        ),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "all_grad_tensors _offload_accumulated_param_ids _offload_partition_only_param_ids "
            "_offload_unpublished_param_ids",
            new_in="0.20.3",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "grad_partitions_flat_buffer"),
        Names(BF16, "BF16_Optimizer", "clear_hp_grads"),
    ),
    no_diff_because="It changes what zero_grad() means for loops that accumulate, which is upstream's to decide.",
    bug_report=BugReport(
        title="engine.zero_grad() does not clear ZeRO's gradients, so a discarded batch is trained on",
        proposal=(
            "Let zero_grad() zero the partitions and restart the accumulation window, if no engine.step() has followed "
            "the last backward. That condition keeps the loops working that call zero_grad() after every "
            "engine.step() while they accumulate."
        ),
    ),
)

_awaits_step: Slot[bool] = Slot("awaits_step")


@FIX.wraps(ENGINE, "DeepSpeedEngine._backward_epilogue")
def _backward_epilogue(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._deepspeed.discarding import OPTIMIZERS

    result = original(engine, *args, **kwargs)
    if isinstance(engine.optimizer, OPTIMIZERS) and not engine.pipeline_parallelism:  # A pipeline runs its own loop.
        _awaits_step.set(engine, True)
    return result


def _take_waiting(owner: Any) -> list[Any]:
    """The engines whose last backward no step has followed, of which `owner` is the engine, model or optimizer."""
    if is_being_traced():
        return []
    engines = (each for each, _ in _awaits_step.items())
    return [e for e in engines if id(owner) in map(id, (e, e.module, e.optimizer)) and _awaits_step.pop(e)]


@FIX.wraps(BF16, "BF16_Optimizer.step")
@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.step")
@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.step")
@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue")
@FIX.wraps(ENGINE, "DeepSpeedEngine.step")
def _gradients_are_used(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """These call `zero_grad` themselves, and mean no more than `.grad`."""
    _take_waiting(owner)
    return original(owner, *args, **kwargs)


@FIX.wraps("torch.nn.modules.module", "Module.zero_grad")
@FIX.wraps(BF16, "BF16_Optimizer.zero_grad")
@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.zero_grad")
@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.zero_grad")
@FIX.wraps(ENGINE, "DeepSpeedEngine.zero_grad")
def _zero_grad(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(owner, *args, **kwargs)
    for engine in _take_waiting(owner):
        is_stocks_own_way = owner is engine.optimizer and engine.zero_optimization_stage() == 3
        if engine._is_gradient_accumulation_boundary is False and not is_stocks_own_way:
            # accelerate leaves out engine.step() while it accumulates, so this may be the loop's habit.
            FIX.warn(
                "zero_grad() was called after a backward that is not the last of its step. Gradients that ZeRO has "
                "partitioned are kept. To discard a batch there, skip its backward on all ranks."
            )
            continue
        from safe_modules._deepspeed.discarding import discard

        with no_way_back():
            if discard(engine.optimizer) and not is_stocks_own_way:
                FIX.repaired("cleared ZeRO's own copy of a gradient that zero_grad() discarded before any step")
    return result
