from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import BF16, ENGINE, STAGE_1_AND_2, STAGE_3

FIX = Fix(
    id="deepspeed.zero-discarded-batch",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under ZeRO, a batch that the script discards with zero_grad() is trained on all the same.",
    cause="By then the gradient is in ZeRO's own buffers, and zero_grad() clears only the parameters' .grad.",
    remedy="Clear those buffers too when the next backward begins. If a step comes first, warn.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/6554",
        "https://github.com/deepspeedai/DeepSpeed/issues/7352",
    ),
    log_lines=("independent_gradient_partition_epilogue\n'NoneType' object is not iterable",),
    relies_on=(
        Names(ENGINE, "DeepSpeedEngine", "_is_gradient_accumulation_boundary pipeline_parallelism"),
        Names(STAGE_1_AND_2, "", "INITIAL_MICRO_STEP_ID"),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "micro_step_id averaged_gradients bit16_groups cpu_offload reset_cpu_buffers "
            "single_partition_of_fp32_groups",
        ),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "all_grad_tensors", new_in="0.17.6"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "_offload_accumulated_param_ids?", new_in="0.19.6"),
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "_offload_partition_only_param_ids? _offload_unpublished_param_ids?",
            new_in="0.20.2",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "grad_partitions_flat_buffer"),
        Names(BF16, "BF16_Optimizer", "clear_hp_grads"),
    ),
)

_awaits_step: Slot[bool] = Slot("awaits_step")
_is_repair: Slot[bool] = Slot("is_repair")
"""For an optimizer whose gradients were discarded. Only a further backward shows that this was meant."""


@FIX.wraps(ENGINE, "DeepSpeedEngine._backward_prologue")
def _backward_prologue(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and _is_repair.get(engine.optimizer) is not None:
        from safe_modules.fixes.zero._gradient_buffers import discard

        is_repair = _is_repair.pop(engine.optimizer)
        with no_way_back():
            if discard(engine.optimizer) and is_repair:
                FIX.repaired("cleared ZeRO's own copy of a gradient that zero_grad() discarded before any step")
    return original(engine, *args, **kwargs)


@FIX.wraps(ENGINE, "DeepSpeedEngine._backward_epilogue")
def _backward_epilogue(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.zero._gradient_buffers import OPTIMIZERS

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
@FIX.wraps(ENGINE, "DeepSpeedEngine.step")
def _step(original: Callable[..., Any], owner: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A loop may train by grace of the fault, and a loss scale falls only if the step sees the overflow."""
    _take_waiting(owner)
    discarded = () if is_being_traced() else _is_repair.items()
    optimizers = [each for each, _ in discarded if each is owner or each is owner.optimizer]
    for optimizer in optimizers:
        _is_repair.pop(optimizer)
    result = original(owner, *args, **kwargs)
    if any(not getattr(each, "overflow", False) for each in optimizers):
        FIX.warn(
            "a step has followed zero_grad() with no backward between, and uses the gradient that ZeRO still holds. "
            "To discard a batch, leave out its step as well.",
            topic="step",
        )
    return result


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue")
def _epilogue(original: Callable[..., Any], optimizer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Like the steps, it calls `zero_grad` itself, and means no more than `.grad`."""
    _take_waiting(optimizer)
    return original(optimizer, *args, **kwargs)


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
        else:
            _is_repair.set(engine.optimizer, not is_stocks_own_way)
    return result
