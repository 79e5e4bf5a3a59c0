from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.torch import FSDP2_PARAMETER, FSDP2_UNIT, UNTRACED, untraced

FIX = Fix(
    id="torch.fsdp2-mixed-dtypes",
    kinds=("repairs",),
    added_in="0.2.0",
    symptom=(
        'FSDP2 with a reduce_dtype raises "expects uniform gradient dtype" when only the last micro-batch uses a '
        "layer, or an AttributeError if that layer is a unit of its own."
    ),
    cause="Without gradient sync, gradients are kept in the reduce dtype. One that comes with the last batch is not.",
    remedy="Cast that gradient like the others, and pass over a unit that has never run.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/196996",),
    log_lines=("reduce-scatter expects uniform gradient dtype", "has no attribute '_unsharded_param'"),
    relies_on=(
        UNTRACED,
        Names(FSDP2_UNIT, "FSDPParamGroup", "fsdp_params reduce_grads"),
        Names(FSDP2_PARAMETER, "FSDPParam", "_unsharded_param unsharded_accumulated_grad reduce_dtype"),
    ),
)


@FIX.wraps(FSDP2_UNIT, "FSDPParamGroup.post_backward", prepare=untraced)
def _post_backward(original: Callable[..., Any], unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if unit.reduce_grads and not is_being_traced():
        fills_gaps = getattr(unit, "reduce_scatter_unused_params", False)
        fresh = [each for each in unit.fsdp_params if each.unsharded_accumulated_grad is None]
        for parameter in fresh if len(fresh) < len(unit.fsdp_params) else ():
            whole = getattr(parameter, "_unsharded_param", None)
            if fills_gaps and whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = sys.modules["torch"].zeros_like(whole)  # FSDP2's own zeros would not be cast.
            parameter.to_accumulated_grad_if_needed()
            if parameter.unsharded_accumulated_grad is not None:
                FIX.repaired("cast a gradient that only the last micro-batch produced to the reduce dtype")
    return original(unit, *args, **kwargs)


@FIX.wraps(FSDP2_PARAMETER, "FSDPParam.to_accumulated_grad_if_needed")
def _to_accumulated(original: Callable[..., None], parameter: Any, /, *args: Any, **kwargs: Any) -> None:
    if parameter.reduce_dtype is None or hasattr(parameter, "_unsharded_param"):
        return original(parameter, *args, **kwargs)
    FIX.repaired("passed over a unit that has not run yet, when a micro-batch's gradients were put aside")
