"""Backward for a block that works on plain shards and all-reduces its output, as transformers 4's `gather` style does.

Inside the block, every gradient is one rank's part. So those that leave it, for its input and for the parameters that
every rank holds whole, are summed. One that enters by another output than the all-reduced one is divided first.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Collection
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate

from safe_modules.nn._tp.clipping import note_plain_shards
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.shared_gradients import sum_gradients


def complete_gradients(
    block: nn.Module,
    sliced: Collection[nn.Module],
    mesh: DeviceMesh,
    agreement: Callable[[], object],
    on_sum: Callable[[Tensor], object],
) -> None:
    """`sliced` are its layers whose parameters are this rank's shards."""
    for module in block.modules():
        if module in sliced:
            module.register_forward_pre_hook(functools.partial(note_plain_shards, mesh))
        elif any(parameter is not None for parameter in module._parameters.values()):
            sum_gradients(module, Team(mesh.get_group()), agreement, on_sum, surely_partial=True)
    # Not a hook: transformers records a router's logits for the loss from inside the hooks.
    block.forward = functools.update_wrapper(
        functools.partial(_forward, block.forward, mesh, agreement, on_sum), type(block).forward
    )


def _forward(
    forward: Callable[..., Any],
    mesh: DeviceMesh,
    agreement: Callable[[], object],
    on_sum: Callable[[Tensor], object],
    /,
    input: Tensor,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if not torch.is_grad_enabled():
        return forward(input, *args, **kwargs)
    if input.requires_grad:
        input = _with_summed_gradient(input, mesh, functools.partial(_before_sum, agreement, on_sum))
    output = forward(input, *args, **kwargs)
    if not isinstance(output, tuple):
        return output
    return output[0], *(_with_divided_gradient(other, mesh.size()) for other in output[1:])


@torch.compiler.disable  # Dynamo would trace the hook, and with it the ranks' agreement.
def _with_summed_gradient(value: Tensor, mesh: DeviceMesh, before_sum: Callable[[Tensor], None]) -> Tensor:
    value = DTensor.from_local(value, mesh, [Replicate()]).to_local(grad_placements=[Partial()])
    value.register_hook(before_sum)
    return value


def _before_sum(agreement: Callable[[], object], on_sum: Callable[[Tensor], object], gradient: Tensor) -> None:
    agreement()
    on_sum(gradient)


def _with_divided_gradient(value: Any, ranks: int) -> Any:
    if isinstance(value, Tensor) and value.requires_grad:
        value = value.view_as(value)
        value.register_hook(lambda gradient: gradient / ranks)
    return value


def refuse_backward(block: nn.Module, refuse: Callable[[Tensor], Tensor]) -> None:
    """Its forward is right, so a job that only generates is left alone."""
    block.register_forward_hook(functools.partial(_hook_output, refuse))


def _hook_output(hook: Callable[[Tensor], Tensor], block: nn.Module, args: Any, output: Any) -> None:
    reduced = output[0] if isinstance(output, tuple) else output
    if reduced.requires_grad:
        reduced.register_hook(hook)
