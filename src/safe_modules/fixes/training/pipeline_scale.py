"""Gradient accumulation over several calls of a pipeline schedule's `step`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import READING_TENSORS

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
        *READING_TENSORS,
    ),
)

_LOOKS = 8


class _Scaled:
    """A stage's gradients, as the last call left them."""

    def __init__(self) -> None:
        self.versions: set[tuple[int, int]] = set()
        self.first_values: Any = None
        """A change through `.data` raises no version. To compare these waits for the device, so it is done seldom."""

        self.looks_left, self.is_the_scripts = _LOOKS, False


_scaled: Slot[_Scaled] = Slot("scaled")

_earlier: dict[int, tuple[list[Any], int]] = {}
"""For each stage whose call has begun and has had no backward yet: those gradients, and the call's divisor."""

_running: set[int] = set()
"""The stages that are inside a call of their schedule."""


def _first_values(gradients: list[Any]) -> Any:
    from safe_modules._probes.fingerprints import plain_values, some_values

    readable = (each for each in map(plain_values, reversed(gradients)) if each is not None)
    return next((some_values(each, 1024).clone() for each in readable), None)


def _left_by_earlier_calls(stage: Any) -> list[Any]:
    """`zero_grad`, a clip or the script's own correction replaces a gradient, or raises its version."""
    if (scaled := _scaled.get(stage)) is None or scaled.is_the_scripts:
        return []
    gradients = _gradients(stage)
    earlier = [each for each in gradients if (id(each), each._version) in scaled.versions]
    if earlier and scaled.looks_left and scaled.first_values is not None:
        scaled.looks_left -= 1
        if (now := _first_values(gradients)) is None or now.shape != scaled.first_values.shape or not now.any():
            return earlier
        scaled.is_the_scripts = not now.isclose(scaled.first_values, 0, 0, equal_nan=True).all()
        if scaled.is_the_scripts:
            return []
        FIX.repaired("kept the gradients of a schedule's earlier calls from being divided again")
    return earlier


def _gradients(stage: Any) -> list[Any]:
    return [each.grad for each in stage.submod.parameters() if each.grad is not None]


@FIX.wraps(_SCHEDULES, "PipelineScheduleMulti.step")
@FIX.wraps(_SCHEDULES, "PipelineScheduleSingle.step")
def _step(original: Callable[..., Any], schedule: Any, /, *args: Any, **kwargs: Any) -> Any:
    stages = getattr(schedule, "_stages", None) or [schedule._stage]
    for stage in stages if schedule.scale_grads and schedule._n_microbatches > 1 else ():
        if earlier := _left_by_earlier_calls(stage):
            _earlier[id(stage)] = earlier, schedule._n_microbatches
    _running.update(map(id, stages))
    try:
        return original(schedule, *args, **kwargs)
    finally:
        for stage in stages:
            _running.discard(id(stage))
            _earlier.pop(id(stage), None)


@FIX.wraps(_STAGE, "_PipelineStageBase.backward_one_chunk")
def _backward(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    if getattr(stage, "has_backward", True):
        _undo_the_coming_division(stage)
    return original(stage, *args, **kwargs)


@FIX.wraps(_STAGE, "_PipelineStageBase.scale_grads")
def _scale(original: Callable[..., Any], stage: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A call with no backward, as `eval` makes, divides too."""
    if id(stage) not in _running:
        return original(stage, *args, **kwargs)
    _undo_the_coming_division(stage)
    result = original(stage, *args, **kwargs)
    scaled, gradients = _scaled.ensure(stage, _Scaled), _gradients(stage)
    scaled.versions = {(id(each), each._version) for each in gradients}
    scaled.first_values = _first_values(gradients) if scaled.looks_left else None
    return result


def _undo_the_coming_division(stage: Any) -> None:
    earlier, divisor = _earlier.pop(id(stage), ((), 1))
    with no_way_back():
        for gradient in earlier:
            gradient.detach().mul_(divisor)
