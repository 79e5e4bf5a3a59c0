from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix

FIX = Fix(
    id="accelerate.fsdp2-early-state",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        "Under FSDP2, save_state raises a bare KeyError with Adagrad, and optimizer state that was loaded before "
        "prepare is silently left behind. In accelerate 1.7, prepare itself raises."
    ),
    cause="prepare puts sharded parameters into the optimizer's groups, but leaves its state under the old ones.",
    remedy="Shard that state like the new parameters, and file it under them.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(
        "https://github.com/huggingface/accelerate/issues/3855",
        "https://github.com/huggingface/accelerate/pull/4142",
    ),
    log_lines=("param_mappings[id(k)]\nKeyError: ",),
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
                FIX.warn(
                    f"{kind} had state before prepare, which is left behind. If you loaded it, do that after prepare."
                )
    return prepared


@FIX.wraps("accelerate.accelerator", "Accelerator.prepare_optimizer", "self", "optimizer")
def _prepare_optimizer(
    original: Callable[..., Any], accelerator: Any, /, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """accelerate 1.7 has put placeholders into the groups by now, and would fail to find the state's parameters."""
    if not (getattr(accelerator, "is_fsdp2", False) and getattr(optimizer, "state", None)):
        return original(accelerator, optimizer, *args, **kwargs)
    grouped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    displaced = [key for key in optimizer.state if isinstance(key, sys.modules["torch"].Tensor) and key not in grouped]
    set_aside = {parameter: optimizer.state.pop(parameter) for parameter in displaced}
    try:
        return original(accelerator, optimizer, *args, **kwargs)
    finally:
        optimizer.state.update(set_aside)
