from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import PARAMETERS

FIX = Fix(
    id="deepspeed.zero-linear-replacement",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="After zero.Init, F.linear fails or gives wrong gradients in models that have nothing to do with ZeRO.",
    cause=(
        "zero.Init replaces F.linear in the whole process, for good, with a function that has no forward mode, "
        "takes no vector weight, cannot be traced by fx and does not conjugate complex gradients."
    ),
    remedy="Use torch's own linear unless an operand is a ZeRO-3 parameter and the weight is a real matrix.",
    affected="deepspeed 0.17.2 to 0.20.4, at least",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/7916",
        "https://github.com/deepspeedai/DeepSpeed/issues/8023",
        "https://github.com/deepspeedai/DeepSpeed/issues/8189",
    ),
    relies_on=(
        Names(PARAMETERS, "Init", "ds_id ds_active_sub_modules"),
        Names("deepspeed.runtime.zero.parameter_offload", "", "FWD_MODULE_STACK"),
        Names("torch", "_C._nn", "linear"),
        Names("torch", "Tensor", "_base"),
    ),
)


@FIX.wraps("deepspeed.runtime.zero.linear", "zero3_linear_wrap", "input", "weight", "bias")
def _linear(
    original: Callable[..., Any], /, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.nn._zero_linear import involves_zero_parameter, native_linear

    is_zeros = involves_zero_parameter(weight, bias, input) or _in_zero_layer()
    if args or kwargs or (is_zeros and weight.dim() != 1 and not weight.is_complex()):
        return original(input, weight, bias, *args, **kwargs)
    FIX.repaired("gave a call of F.linear back to torch, as DeepSpeed's replacement is only for ZeRO-3's real matrices")
    with no_way_back():
        return native_linear(input, weight, bias)


def _for_torchscript(original: Callable[..., Any]) -> Callable[..., Any]:
    """From torch 2.14 on, TorchScript refuses the autograd function that DeepSpeed's linear calls."""
    import torch

    from safe_modules.nn._zero_linear import scriptable_linear

    try:
        torch.jit.script(original)
    except RuntimeError:
        FIX.repaired("gave F.linear back to torch in TorchScript, which cannot compile DeepSpeed's replacement")
        return scriptable_linear
    return original


_linear.for_torchscript = _for_torchscript  # type: ignore[attr-defined]


def _in_zero_layer() -> bool:
    """A layer may pass a copy of its ZeRO-3 weight, such as a cast, and must keep DeepSpeed's rounding."""
    running = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", None)
    own = running[-1].parameters(recurse=False) if running else ()
    return any(getattr(parameter, "ds_active_sub_modules", None) for parameter in own)
