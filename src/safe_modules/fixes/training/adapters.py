"""Switching peft's adapters, on or off or from one to another, in the middle of training."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.events import is_being_traced, listing
from safe_modules.engine.fix import Fix, Names

SWITCH = Fix(
    id="peft.checkpointed-switch",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With activation checkpointing, switching adapters between forward and backward gives wrong gradients.",
    cause="The blocks are recomputed with the adapter that is active during the backward pass.",
    remedy="Note what each layer had selected before a switch, and select that again while its block is recomputed.",
    links=("https://github.com/huggingface/peft/issues/2832",),
    relies_on=(
        Names("peft.tuners.tuners_utils", "BaseTunerLayer", "_active_adapter _disable_adapters"),
        Names("peft.utils.other", "ModulesToSaveWrapper", "_active_adapter _disable_adapters"),
        Names("torch.utils.checkpoint", "CheckpointFunction.forward", "run_function"),
        Names("torch", "_C._autograd", "_get_current_graph_task_keep_graph"),
    ),
)


@SWITCH.wraps("peft.utils.other", "ModulesToSaveWrapper.enable_adapters")
@SWITCH.wraps("peft.utils.other", "ModulesToSaveWrapper.set_adapter")
@SWITCH.wraps("peft.tuners.tuners_utils", "BaseTunerLayer.enable_adapters")
@SWITCH.wraps("peft.tuners.tuners_utils", "BaseTunerLayer.set_adapter")
def _switch(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.training._adapter_history import note_switch

    note_switch(layer)
    return original(layer, *args, **kwargs)


def _remembering(function: Callable[..., Any], *, is_reentrant: bool) -> Callable[..., Any]:
    if "peft" not in sys.modules:
        return function
    from safe_modules.fixes.training._adapter_history import as_it_runs_now

    return as_it_runs_now(
        function,
        lambda: SWITCH.repaired("recomputed a block with the adapter that its forward pass used"),
        is_reentrant=is_reentrant,
    )


@SWITCH.wraps("torch.utils.checkpoint", "CheckpointFunction.forward", "ctx", "run_function")
def _reentrant(original: Callable[..., Any], ctx: Any, /, run_function: Any, *args: Any, **kwargs: Any) -> Any:
    recompute = _remembering(run_function, is_reentrant=True)
    outputs = original(ctx, run_function, *args, **kwargs)
    ctx.run_function = recompute
    return outputs


@SWITCH.wraps("torch.utils.checkpoint", "_CheckpointFrame.__init__", "self", "recompute_fn")
def _frame(original: Callable[..., None], frame: Any, /, recompute_fn: Any, *args: Any, **kwargs: Any) -> None:
    original(frame, _remembering(recompute_fn, is_reentrant=False), *args, **kwargs)


DISABLE = Fix(
    id="peft.disable-adapter",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="After disable_adapter(), adapter weights that the script had frozen are silently trained.",
    cause="Leaving it makes all of the active adapter's weights trainable, and all the others' frozen.",
    remedy="Put requires_grad back as it was, unless the script has changed it or the adapter inside the block.",
    links=("https://github.com/huggingface/peft/issues/3447",),
)


@DISABLE.wraps("peft.peft_model", "PeftModel.disable_adapter")
def _disable_adapter(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced():
        return original(model, *args, **kwargs)
    return _restoring(model, lambda: original(model, *args, **kwargs))  # A decorator needs a block for each call.


@contextlib.contextmanager
def _restoring(model: Any, block: Callable[[], Any]) -> Iterator[Any]:
    parameters = dict(model.named_parameters())

    def flags() -> list[bool]:
        return [each.requires_grad for each in parameters.values()]

    before, is_untouched = flags(), False
    try:
        with block() as value:
            inside = flags(), model.active_adapter
            try:
                yield value
            finally:
                is_untouched = inside == (flags(), model.active_adapter)
    finally:
        changed = [name for name, was, now in zip(parameters, before, flags(), strict=True) if was != now]
        if changed and is_untouched:
            for name in changed:
                parameters[name].requires_grad_(not parameters[name].requires_grad)
            DISABLE.repaired(f"put back requires_grad of {listing(changed, 2)}, which disable_adapter() had changed")
