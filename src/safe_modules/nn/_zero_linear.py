"""A linear layer that lets ZeRO-3 free its weight between forward and backward."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

# `F.linear` itself is whatever DeepSpeed last put there.
native_linear = torch._C._nn.linear


class ZeroLinear(nn.Linear):
    """`nn.Linear` for ZeRO-3, with a backward that is right on every DeepSpeed release.

    Any of input, weight and bias may be frozen, and the input may have any rank, under autocast and either
    kind of activation checkpointing. It has the arguments and state dict of `nn.Linear`, and computes
    the same bits as one until ZeRO-3 partitions its weight. DeepSpeed need not be installed.
    """

    def forward(self, input: Tensor) -> Tensor:
        if is_zero_parameter(self.weight):
            return ZeroLinearFunction.apply(input, self.weight, self.bias)
        return native_linear(input, self.weight, self.bias)


class ZeroLinearFunction(torch.autograd.Function):
    """Native `linear` saves a transposed view of the weight, which keeps the gathered copy alive until backward."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        # Not through `save_for_backward`: non-reentrant checkpointing would compare the weight's shape after ZeRO-3
        # has emptied it, and hooks that offload saved tensors would copy the whole of it.
        ctx.weight = weight
        ctx.save_for_backward(input if ctx.needs_input_grad[1] else None)
        device = input.device.type
        ctx.autocast = {
            "device_type": device,
            "dtype": torch.get_autocast_dtype(device),
            "enabled": torch.is_autocast_enabled(device),
            "cache_enabled": False,  # It would keep a whole copy of the weight until the region ends.
        }
        with torch.autocast(**ctx.autocast) if ctx.autocast["enabled"] else contextlib.nullcontext():
            output = native_linear(input, weight, bias)
        return output.detach()  # Autograd forbids in-place changes to a view that a custom function returns.

    @staticmethod
    def backward(ctx: Any, grad_output: Tensor) -> tuple[Tensor | None, ...]:
        (input,) = ctx.saved_tensors
        with torch.autocast(**ctx.autocast), _gathered(ctx.weight):
            return linear_gradients(grad_output, input, ctx.weight, ctx.needs_input_grad)


def linear_gradients(
    grad_output: Tensor, input: Tensor, weight: Tensor, needed: Sequence[bool]
) -> tuple[Tensor | None, ...]:
    """The gradients of input, weight and bias, one for each entry of `needed`."""
    grad_rows = _as_rows(grad_output)
    gradients = (
        grad_output.matmul(weight.conj()) if needed[0] else None,
        grad_rows.t().matmul(_as_rows(input).conj()) if needed[1] else None,
        grad_rows.sum(0) if len(needed) > 2 and needed[2] else None,
    )
    return gradients[: len(needed)]


def _as_rows(tensor: Tensor) -> Tensor:
    return tensor.unsqueeze(0).flatten(0, -2)


def is_zero_parameter(value: object) -> bool:
    return isinstance(value, Tensor) and hasattr(value, "ds_id")  # An fx proxy claims to have every attribute.


def involves_zero_parameter(*operands: object) -> bool:
    """Whether any operand is a ZeRO-3 parameter or a view of one, such as a slice of a fused projection."""
    for operand in operands:
        if isinstance(operand, Tensor) and (is_zero_parameter(operand) or is_zero_parameter(operand._base)):
            return True
    return False


@contextlib.contextmanager
def _gathered(weight: Any) -> Iterator[None]:
    """ZeRO-3's module hooks normally gather the weight, but not for a backward that they do not see."""
    partitioned = is_zero_parameter(weight) and weight.ds_status.name == "NOT_AVAILABLE"
    if partitioned:
        weight.all_gather()
    try:
        yield
    finally:
        if partitioned:
            weight.partition()


def scriptable_linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    return torch._C._nn.linear(input, weight, bias)
