"""Optimizers that work on whole layers or matrices, under FSDP1."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import at_steps, works_by_layer

_FLAT = "torch.distributed.fsdp._flat_param"

FIX = Fix(
    id="torch.fsdp-flat-optimizer",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="Under FSDP1, Adafactor, LAMB and other optimizers that work by layer are silently another algorithm.",
    cause="The optimizer is given flat shards, so its norms and factors span a part of a layer, or parts of many.",
    remedy="Warn at the first step, and name the optimizer.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/490",),
    relies_on=(
        Names(_FLAT, "FlatParamHandle", "flat_param uses_sharded_strategy _use_orig_params"),
        Names(_FLAT, "FlatParameter", "_params? _shapes?"),
    ),
)

_handles: Slot[bool] = Slot("handles")
_seen: Slot[bool] = Slot("seen")


@FIX.wraps(_FLAT, "FlatParamHandle.__init__")
def _flattens(original: Callable[..., None], handle: Any, /, *args: Any, **kwargs: Any) -> None:
    original(handle, *args, **kwargs)
    _handles.set(handle, True)


@at_steps(FIX, "pre")
def _first_step(optimizer: Any, *_: Any) -> None:
    if _handles.is_empty() or _seen.get(optimizer):
        return
    _seen.set(optimizer, True)
    if name := works_by_layer(optimizer):
        flat = {id(each) for handle, _ in _handles.items() for each in _flat_ones(handle)}
        if any(id(each) in flat and each.requires_grad for group in optimizer.param_groups for each in group["params"]):
            FIX.warn(
                f"{name} works by layer or by matrix, but FSDP1 gives it flat shards, so this job does not compute "
                f"{name}'s update. Use an optimizer that works by element, such as AdamW, or train under DDP, or under "
                "FSDP2 with an optimizer that takes DTensors."
            )


def _flat_ones(handle: Any) -> list[Any]:
    """A unit that is not sharded leaves the original parameters their shapes."""
    if not handle._use_orig_params:
        return [handle.flat_param]
    return handle.flat_param._params if handle.uses_sharded_strategy else []
