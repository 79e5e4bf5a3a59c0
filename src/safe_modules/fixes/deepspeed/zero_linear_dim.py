from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "deepspeed.zero-linear-dim"
MODULE = "deepspeed.runtime.zero.linear"

# Upstream repaired the two forms a year apart, so the probe says which of them this release has.
_stock_fails = {"frozen weight": False, "unbatched input": False}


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


def _backward(original: Callable[..., Any], ctx: Any, grad_output: Any) -> Any:
    needed = ctx.needs_input_grad
    frozen_weight = len(needed) > 2 and needed[2] and not needed[1]
    unbatched = grad_output.dim() == 1 and any(needed[1:])
    if not ((frozen_weight and _stock_fails["frozen weight"]) or (unbatched and _stock_fails["unbatched input"])):
        return original(ctx, grad_output)

    import torch

    from safe_modules.nn._zero_linear import linear_gradients

    fire(ID, "computed a ZeRO-3 linear's gradients for a frozen weight or an unbatched input, where DeepSpeed raises")
    input, weight, _ = ctx.saved_tensors
    # Under autocast the forward ran in the dtype of its output, and so must the backward.
    with torch.autocast(grad_output.device.type, enabled=False):
        dtype = grad_output.dtype
        return linear_gradients(
            grad_output, input.to(dtype) if needed[1] else input, weight.to(dtype) if needed[0] else weight, needed
        )


FIX = Fix(
    id=ID,
    symptom="Training only the biases under ZeRO-3 dies in backward with UnboundLocalError on 'dim'.",
    cause="The ZeRO-3 linear's backward sets dim only when the weight needs a gradient, and takes it to be 2 or more.",
    remedy="Compute the gradients ourselves for a frozen weight or an unbatched input, and only then.",
    affected="deepspeed 0.11.0 to 0.17.3; unbatched inputs until 0.19.4",
    fixed_in="0.17.4",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/7435",
        "https://github.com/deepspeedai/DeepSpeed/pull/7449",
    ),
    log_lines=("cannot access local variable 'dim'", "local variable 'dim' referenced before assignment"),
    hooks=(Hook(MODULE, "LinearFunctionForZeroStage3.backward", _backward, parameters=("ctx", "grad_output")),),
    is_needed=_is_needed,
)
