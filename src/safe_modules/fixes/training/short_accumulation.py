from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="accelerate.short-accumulation",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="With accelerator.accumulate, the last step of an epoch has too small a gradient.",
    cause="The window closes with the loader, but its losses are divided by the full number of accumulation steps.",
    remedy="Warn once. It weights every example alike, which may be intended, and programs may allow for it.",
    relies_on=(Names("accelerate.accelerator", "Accelerator", "step"),),
)


@FIX.wraps("accelerate.accelerator", "Accelerator._do_sync")
def _do_sync(original: Callable[..., None], accelerator: Any, /, *args: Any, **kwargs: Any) -> None:
    state = accelerator.gradient_state
    if state.sync_with_dataloader and state.end_of_dataloader and (short := (accelerator.step + 1) % state.num_steps):
        FIX.warn(
            f"the last accumulation window of this epoch has {short} of {state.num_steps} batches, but each loss is "
            f"still divided by {state.num_steps}, so its gradient is too small. Unless you allow for that, multiply "
            f"those losses by {state.num_steps}/{short}, or set sync_with_dataloader=False in "
            "GradientAccumulationPlugin.",
            topic="short window",
        )
    original(accelerator, *args, **kwargs)
