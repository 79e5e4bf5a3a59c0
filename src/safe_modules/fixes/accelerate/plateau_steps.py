from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="accelerate.plateau-steps",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="A prepared ReduceLROnPlateau runs out of patience too early, and may cut the rate of a run that improves.",
    cause="A prepared scheduler steps once for each rank, and the repeats see no improvement on the first.",
    remedy="Step a plateau scheduler once. Scripts make up for the others' repeats, so those stay.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(
        "https://github.com/huggingface/accelerate/issues/3797",
        "https://github.com/huggingface/accelerate/issues/2926",
        "https://github.com/huggingface/accelerate/issues/2142",
    ),
    relies_on=(Names("accelerate.scheduler", "AcceleratedScheduler", "scheduler split_batches step_with_optimizer"),),
)


@FIX.wraps("accelerate.scheduler", "AcceleratedScheduler.step")
def _step(original: Callable[..., Any], prepared: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plateau = isinstance(prepared.scheduler, sys.modules["torch"].optim.lr_scheduler.ReduceLROnPlateau)
    if not is_plateau or prepared.split_batches or not prepared.step_with_optimizer:
        return original(prepared, *args, **kwargs)
    if sys.modules["accelerate"].PartialState().num_processes > 1:
        FIX.repaired(
            "stepped ReduceLROnPlateau once, rather than once for each rank. If you had multiplied its patience to "
            "make up for that, divide it again."
        )
    prepared.split_batches = True  # With which it steps once.
    try:
        return original(prepared, *args, **kwargs)
    finally:
        prepared.split_batches = False
