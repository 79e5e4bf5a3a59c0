"""Completes the gradient of a parameter that every rank holds but uses only for its own heads."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from safe_modules.nn._tp.exchange import Team

_ATTRIBUTE = "_safe_modules_sums_gradients"


def sum_gradients(
    module: nn.Module,
    team: Team,
    before_first_use: Callable[[], None] | None = None,
    on_sum: Callable[[Tensor], object] | None = None,
) -> None:
    """Sum each backward's contribution over the ranks, before it is added to `.grad`."""
    if _ATTRIBUTE not in vars(module) and team.size > 1:
        vars(module)[_ATTRIBUTE] = True
        module.register_forward_pre_hook(_Summer(team, before_first_use, on_sum))


class _Summer:
    """Hooks the parameters from a forward, because loading and FSDP replace those that exist when sharding."""

    def __init__(
        self, team: Team, before_first_use: Callable[[], None] | None, on_sum: Callable[[Tensor], object] | None
    ) -> None:
        self._team = team
        self._before_first_use = before_first_use
        self._on_sum = on_sum
        self._seen: dict[str, Tensor] = {}

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled():
            return
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad and self._seen.get(name) is not parameter:
                self._hook(name, parameter)

    @torch.compiler.disable
    def _hook(self, name: str, parameter: Tensor) -> None:
        self._seen[name] = parameter
        # A DTensor completes its own gradient, and a hook is how a script would have done so.
        if isinstance(parameter, DTensor) or parameter._backward_hooks or parameter._post_accumulate_grad_hooks:
            return
        if self._before_first_use is not None:
            self._before_first_use()
        owner = weakref.proxy(parameter)
        parameter.register_hook(lambda gradient: self._sum(owner, gradient))

    def _sum(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._team.group)
        if self._on_sum is not None:
            self._on_sum(parameter)
        return total

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": {}}  # A copied parameter has no hooks.
