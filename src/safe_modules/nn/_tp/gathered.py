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

from safe_modules.nn._tp.clipping import note_plain_shards
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.partial_gradient import PartialGradient, forward_begins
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
            sum_gradients(module, Team(mesh.get_group()), agreement, on_sum)
    # A hook, so that it comes before those of the script, and meets the gradient after any sum that they make.
    block.register_forward_pre_hook(entry := _Entry(Team(mesh.get_group()), agreement, on_sum))
    # Not a hook: transformers records a router's logits for the loss from inside the hooks.
    block.forward = functools.update_wrapper(functools.partial(_forward, block.forward, entry), type(block).forward)


class _Entry:
    """Sums the gradient of a block's input."""

    def __init__(self, team: Team, agreement: Callable[[], object], on_sum: Callable[[Tensor], object]) -> None:
        self._ranks, self._agreement, self._on_sum = team.size, agreement, on_sum
        self._gradient = PartialGradient(team)

    def __call__(self, block: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...] | None:
        forward_begins()
        if not torch.is_grad_enabled() or not args or not args[0].requires_grad:
            return None
        return _with_hook(args[0], self._sum), *args[1:]

    def _sum(self, gradient: Tensor) -> Tensor | None:
        self._agreement()
        if (total := self._gradient.total_of(gradient)) is not None:
            self._on_sum(total)
        self._gradient.step_has_passed()
        return total

    def divide(self, gradient: Tensor) -> Tensor | None:
        return None if self._gradient.is_ours_to_sum is False else gradient / self._ranks


def _forward(forward: Callable[..., Any], entry: _Entry, /, *args: Any, **kwargs: Any) -> Any:
    output = forward(*args, **kwargs)
    if not torch.is_grad_enabled() or not isinstance(output, tuple):
        return output
    return output[0], *(_with_hook(other, entry.divide) for other in output[1:])


@torch.compiler.disable  # Dynamo would trace the hook, and with it the ranks' agreement.
def _with_hook(value: Any, hook: Callable[[Tensor], Tensor | None]) -> Any:
    if isinstance(value, Tensor) and value.requires_grad:
        value = value.view_as(value)
        value.register_hook(hook)
    return value


def at_backward(block: nn.Module, listener: Callable[[Tensor], None]) -> None:
    """Its forward is right, so a job that only generates is left alone."""
    block.register_forward_hook(functools.partial(_hook_output, listener))


def _hook_output(hook: Callable[[Tensor], None], block: nn.Module, args: Any, output: Any) -> None:
    reduced = output[0] if isinstance(output, tuple) else output
    if reduced.requires_grad:
        reduced.register_hook(hook)
