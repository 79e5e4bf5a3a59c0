"""Gradient accumulation over several calls of a pipeline schedule's `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names

_SCHEDULES, _STAGE = "torch.distributed.pipelining.schedules", "torch.distributed.pipelining.stage"

FIX = Fix(
    id="torch.pipeline-accumulation",
    kinds=("repairs",),
    added_in="0.3.0",
    changes_results=True,
    symptom="Gradients that accumulate over several calls of a pipeline schedule's step are mostly the last call's.",
    cause="Each call ends by dividing .grad by its number of micro-batches, and with it what earlier calls left there.",
    remedy="Multiply what an earlier call left by that number, unless the script has touched it since.",
    links=("https://github.com/pytorch/torchtitan/issues/1733",),
    relies_on=(
        Names(_SCHEDULES, "_PipelineSchedule", "_n_microbatches scale_grads"),
        Names(_SCHEDULES, "PipelineScheduleSingle", "_stage"),
        Names(_SCHEDULES, "PipelineScheduleMulti", "_stages"),
        Names(_STAGE, "_PipelineStageBase", "submod"),
        Names("torch", "Tensor", "_version"),
    ),
)

_scaled: Slot[set[tuple[int, int]]] = Slot("scaled")
"""For each stage, the id and version of each gradient as the last call left it."""

_earlier: dict[int, tuple[list[Any], int]] = {}
"""For each stage whose call has begun and has had no backward yet: those gradients, and the call's divisor."""

_looks_left = 8
"""A look at the gradients waits for the device, and is only for the log."""


def _gradients(stage: Any) -> list[Any]:
    return [each.grad for each in stage.submod.parameters() if each.grad is not None]


@FIX.wraps(_SCHEDULES, "PipelineScheduleMulti.step")
@FIX.wraps(_SCHEDULES, "PipelineScheduleSingle.step")
def _step(original: Callable[..., Any], schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    """`zero_grad`, a clip or the script's own correction replaces a gradient, or raises its version."""
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    for stage in stages if schedule.scale_grads and schedule._n_microbatches > 1 else ():
        scaled = _scaled.get(stage) or ()
        if earlier := [each for each in _gradients(stage) if (id(each), each._version) in scaled]:
            _earlier[id(stage)] = earlier, schedule._n_microbatches
    try:
        return original(schedule, *args, **kwargs)
    finally:
        for stage in stages:
            _earlier.pop(id(stage), None)


@FIX.wraps(_STAGE, "_PipelineStageBase.backward_one_chunk")
def _backward(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(stage, "has_backward", True):
        _undo_the_coming_division(stage)
    return original(stage, *args, **kwargs)


@FIX.wraps(_STAGE, "_PipelineStageBase.scale_grads")
def _scale(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call with no backward, as `eval` makes, divides too."""
    _undo_the_coming_division(stage)
    result = original(stage, *args, **kwargs)
    _scaled.set(stage, {(id(each), each._version) for each in _gradients(stage)})
    return result


def _undo_the_coming_division(stage: Any) -> None:
    global _looks_left
    earlier, divisor = _earlier.pop(id(stage), ((), 1))
    with no_way_back():
        for gradient in earlier:
            gradient.detach().mul_(divisor)
    if earlier and _looks_left:
        _looks_left -= 1
        local = (getattr(each, "_local_tensor", each) for each in earlier)
        if any(each.is_sparse or each.any() for each in local):  # `.data.zero_()` leaves the version alone.
            FIX.repaired("kept the gradients of a schedule's earlier calls from being divided again")
