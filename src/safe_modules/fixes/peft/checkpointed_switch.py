from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "peft.checkpointed-switch"


def _switch(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._peft.adapter_history import note_switch

    note_switch(layer)
    return original(layer, *args, **kwargs)


def _remembering(function: Callable[..., Any]) -> Callable[..., Any]:
    if "peft" not in sys.modules:
        return function
    from safe_modules._peft.adapter_history import as_it_runs_now

    return as_it_runs_now(function, lambda: fire(ID, "recomputed a block with the adapter that its forward pass used"))


def _reentrant(original: Callable[..., Any], ctx: Any, /, run_function: Any, *args: Any) -> Any:
    recompute = _remembering(run_function)
    outputs = original(ctx, run_function, *args)
    ctx.run_function = recompute
    return outputs


def _frame(original: Callable[..., None], frame: Any, /, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
    original(frame, _remembering(recompute_fn), *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="With activation checkpointing, switching adapters between forward and backward gives wrong gradients.",
    cause="The blocks are recomputed with the adapter that is active during the backward pass.",
    remedy="Note what each layer had selected before a switch, and select that again while its block is recomputed.",
    affected="peft 0.16.0 to 0.22.0, at least",
    links=("https://github.com/huggingface/peft/issues/2832",),
    hooks=(
        Hook("peft.tuners.tuners_utils", "BaseTunerLayer.set_adapter", _switch),
        Hook("peft.tuners.tuners_utils", "BaseTunerLayer.enable_adapters", _switch),
        Hook("peft.utils.other", "ModulesToSaveWrapper.set_adapter", _switch),
        Hook("peft.utils.other", "ModulesToSaveWrapper.enable_adapters", _switch),
        Hook("torch.utils.checkpoint", "CheckpointFunction.forward", _reentrant, ("ctx", "run_function")),
        Hook("torch.utils.checkpoint", "_CheckpointFrame.__init__", _frame, ("self", "recompute_fn")),
    ),
    no_diff_because="peft does not make the checkpoint call, and torch offers it no hook into one: that needs an API.",
)
