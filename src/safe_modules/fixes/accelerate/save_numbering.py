from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix

MODULE = "accelerate.accelerator"

FIX = Fix(
    id="accelerate.save-numbering",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom=(
        'After a restart, save_state raises "Checkpoint directory ... already exists", or with total_limit deletes '
        "each new checkpoint as the oldest."
    ),
    cause="load_state leaves the counter of automatic checkpoint names at 0.",
    remedy="After a load, set it past the newest whole checkpoint.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/huggingface/accelerate/issues/3306",),
    log_lines=("Checkpoint directory ... already exists. Please manually override",),
)


@FIX.wraps(MODULE, "Accelerator.load_state")
def _load_state(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *args, **kwargs)
    if accelerator.project_configuration.automatic_checkpoint_naming:
        from safe_modules._saves.accelerate_state import next_number, series_folder

        number = next_number(series_folder(accelerator))
        if number > accelerator.project_configuration.iteration:
            accelerator.project_configuration.iteration = number
            FIX.repaired(f"save_state goes on from checkpoint_{number}, rather than numbering from 0 again")
    return result
