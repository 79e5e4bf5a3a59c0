from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import BugReport, Fix, Names

FIX = Fix(
    id="peft.checkpointed-switch",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With activation checkpointing, switching adapters between forward and backward gives wrong gradients.",
    cause="The blocks are recomputed with the adapter that is active during the backward pass.",
    remedy="Note what each layer had selected before a switch, and select that again while its block is recomputed.",
    affected="peft 0.16.0 to 0.22.0, at least",
    links=("https://github.com/huggingface/peft/issues/2832",),
    relies_on=(
        Names("peft.tuners.tuners_utils", "BaseTunerLayer", "_active_adapter _disable_adapters"),
        Names("peft.utils.other", "ModulesToSaveWrapper", "_active_adapter _disable_adapters"),
        Names("torch.utils.checkpoint", "CheckpointFunction.forward", "run_function"),
        Names("torch", "_C._autograd", "_get_current_graph_task_keep_graph"),
    ),
    no_diff_because="peft does not make the checkpoint call, and torch offers it no hook into one: that needs an API.",
    bug_report=BugReport(
        title="Switching adapters before backward gives wrong gradients under activation checkpointing",
        proposal=(
            "Raise when a layer is recomputed in backward with other adapters than its forward had, or restore those "
            "adapters for the recomputation. Either needs each layer to note its selection in the forward."
        ),
    ),
)


@FIX.wraps("peft.utils.other", "ModulesToSaveWrapper.enable_adapters")
@FIX.wraps("peft.utils.other", "ModulesToSaveWrapper.set_adapter")
@FIX.wraps("peft.tuners.tuners_utils", "BaseTunerLayer.enable_adapters")
@FIX.wraps("peft.tuners.tuners_utils", "BaseTunerLayer.set_adapter")
def _switch(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._peft.adapter_history import note_switch

    note_switch(layer)
    return original(layer, *args, **kwargs)


def _remembering(function: Callable[..., Any], *, is_reentrant: bool) -> Callable[..., Any]:
    if "peft" not in sys.modules:
        return function
    from safe_modules._peft.adapter_history import as_it_runs_now

    return as_it_runs_now(
        function,
        lambda: FIX.repaired("recomputed a block with the adapter that its forward pass used"),
        is_reentrant=is_reentrant,
    )


@FIX.wraps("torch.utils.checkpoint", "CheckpointFunction.forward", "ctx", "run_function")
def _reentrant(original: Callable[..., Any], ctx: Any, /, run_function: Any, *args: Any, **kwargs: Any) -> Any:
    recompute = _remembering(run_function, is_reentrant=True)
    outputs = original(ctx, run_function, *args, **kwargs)
    ctx.run_function = recompute
    return outputs


@FIX.wraps("torch.utils.checkpoint", "_CheckpointFrame.__init__", "self", "recompute_fn")
def _frame(original: Callable[..., None], frame: Any, /, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
    original(frame, _remembering(recompute_fn, is_reentrant=False), *args, **kwargs)
