"""The linear function that ZeRO-3 puts in place of torch's. `nn/_zero_linear.py` has the corrected one."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import PARAMETERS

MODULE = "deepspeed.runtime.zero.linear"

DIM = Fix(
    id="deepspeed.zero-linear-dim",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="Training only the biases under ZeRO-3 dies in backward with UnboundLocalError on 'dim'.",
    cause="The ZeRO-3 linear's backward sets dim only when the weight needs a gradient, and takes it to be 2 or more.",
    remedy="Compute the gradients ourselves for a frozen weight or an unbatched input, and only then.",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/7435",
        "https://github.com/deepspeedai/DeepSpeed/pull/7449",
    ),
    log_lines=(
        "cannot access local variable 'dim'",
        "local variable 'dim' referenced before assignment",
        "zero/linear.py\ninconsistent tensor size",
    ),
)


# Upstream repaired the two forms a year apart, so the probe says which of them this release has.
_stock_fails = {"frozen weight": False, "unbatched input": False}


@DIM.probe
def _is_needed() -> bool:
    _stock_fails["frozen weight"] = _backward_fails(input_shape=(1, 2), train_weight=False)
    _stock_fails["unbatched input"] = _backward_fails(input_shape=(2,), train_weight=True)
    return any(_stock_fails.values())


def _backward_fails(input_shape: tuple[int, ...], train_weight: bool) -> bool:
    import torch

    function = sys.modules[MODULE].LinearFunctionForZeroStage3
    with torch.inference_mode(False), torch.enable_grad():
        input, weight, bias = (torch.ones(s, dtype=torch.float32, device="cpu") for s in (input_shape, (3, 2), (3,)))
        output = function.apply(input, weight.requires_grad_(train_weight), bias.requires_grad_())
        try:
            # Called directly: the autograd engine would start its device threads, and a later fork would fail.
            output.grad_fn.apply(torch.ones_like(output))
        except (UnboundLocalError, RuntimeError):
            return True
    return False


@DIM.wraps(MODULE, "LinearFunctionForZeroStage3.backward", "ctx", "grad_output")
def _backward(original: Callable[..., Any], ctx: Any, grad_output: Any, *args: Any, **kwargs: Any) -> Any:
    needed = ctx.needs_input_grad
    frozen_weight = len(needed) > 2 and needed[2] and not needed[1]
    unbatched = grad_output.dim() == 1 and any(needed[1:])
    would_fail = (frozen_weight and _stock_fails["frozen weight"]) or (unbatched and _stock_fails["unbatched input"])
    if args or kwargs or not would_fail:
        return original(ctx, grad_output, *args, **kwargs)

    import torch

    from safe_modules.nn._zero_linear import linear_gradients

    DIM.repaired(
        "computed a ZeRO-3 linear's gradients for a frozen weight or an unbatched input, where DeepSpeed raises"
    )
    # Under autocast the forward ran in the dtype of its output, and so must the backward.
    with no_way_back(), torch.autocast(grad_output.device.type, enabled=False):
        input, weight, _ = ctx.saved_tensors
        dtype = grad_output.dtype
        return linear_gradients(
            grad_output, input.to(dtype) if needed[1] else input, weight.to(dtype) if needed[0] else weight, needed
        )


REPLACEMENT = Fix(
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
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/7916",
        "https://github.com/deepspeedai/DeepSpeed/issues/8023",
        "https://github.com/deepspeedai/DeepSpeed/issues/8189",
    ),
    relies_on=(
        Names(PARAMETERS, "Init", "ds_id? ds_active_sub_modules?"),
        Names("deepspeed.runtime.zero.parameter_offload", "", "FWD_MODULE_STACK"),
        Names("torch", "_C._nn", "linear"),
        Names("torch", "Tensor", "_base"),
    ),
)


@REPLACEMENT.wraps("deepspeed.runtime.zero.linear", "zero3_linear_wrap", "input", "weight", "bias")
def _linear(
    original: Callable[..., Any], /, input: Any, weight: Any, bias: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.nn._zero_linear import involves_zero_parameter, native_linear

    is_zeros = involves_zero_parameter(weight, bias, input) or _in_zero_layer()
    if args or kwargs or (is_zeros and weight.dim() != 1 and not weight.is_complex()):
        return original(input, weight, bias, *args, **kwargs)
    REPLACEMENT.repaired(
        "gave a call of F.linear back to torch, as DeepSpeed's replacement is only for ZeRO-3's real matrices"
    )
    with no_way_back():
        return native_linear(input, weight, bias)


def _for_torchscript(original: Callable[..., Any]) -> Callable[..., Any]:
    """From torch 2.14 on, TorchScript refuses the autograd function that DeepSpeed's linear calls."""
    import torch

    from safe_modules.nn._zero_linear import scriptable_linear

    try:
        torch.jit.script(original)
    except RuntimeError:
        REPLACEMENT.repaired("gave F.linear back to torch in TorchScript, which cannot compile DeepSpeed's replacement")
        return scriptable_linear
    return original


_linear.for_torchscript = _for_torchscript  # type: ignore[attr-defined]


def _in_zero_layer() -> bool:
    """A layer may pass a copy of its ZeRO-3 weight, such as a cast, and must keep DeepSpeed's rounding."""
    running = getattr(sys.modules.get("deepspeed.runtime.zero.parameter_offload"), "FWD_MODULE_STACK", None)
    own = running[-1].parameters(recurse=False) if running else ()
    return any(getattr(parameter, "ds_active_sub_modules", None) for parameter in own)
