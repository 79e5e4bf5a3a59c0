from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix

FIX = Fix(
    id="accelerate.fsdp2-early-state",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    symptom=(
        "Under FSDP2, save_state raises a bare KeyError with Adagrad, and optimizer state that was loaded before "
        "prepare is silently left behind."
    ),
    cause="prepare puts sharded parameters into the optimizer's groups, but leaves its state under the old ones.",
    remedy="Shard that state like the new parameters, and file it under them.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
)


@FIX.wraps("accelerate.accelerator", "Accelerator.prepare")
def _prepare(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(accelerator, "is_fsdp2", False):
        return original(accelerator, *args, **kwargs)
    from safe_modules._resume.replaced_parameters import move_state
    from safe_modules.checkpoint._rehearsal import without_accelerate

    optimizers = [without_accelerate(each) for each in args if isinstance(each, sys.modules["torch.optim"].Optimizer)]
    with_state = [
        (optimizer, number, position, parameter)
        for optimizer in optimizers
        for number, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
        if getattr(optimizer, "state", {}).get(parameter)
    ]
    prepared = original(accelerator, *args, **kwargs)
    for optimizer, number, position, old in with_state:
        group = optimizer.param_groups[number]
        new = group["params"][position]
        if hasattr(new, "device_mesh") and old in optimizer.state and new not in optimizer.state:
            kind = type(optimizer).__name__
            if move_state(optimizer, group, old, new):
                FIX.repaired(f"moved the state that {kind} had before prepare to the sharded parameters")
            else:
                FIX.warn(f"{kind} had state before prepare that cannot be sharded, so it starts afresh. Load it after.")
    return prepared
