"""Completes the gradient of a parameter that every rank holds but uses only for its own heads."""

from __future__ import annotations

import functools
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
    surely_partial: bool = False,
) -> None:
    """Sum each backward's contribution over the ranks, before it is added to `.grad`.

    A script may do that itself, in a hook or an autograd function. So unless `surely_partial`, the first gradient
    that is not zero decides: one that is already the same on every rank is left alone for good.
    """
    if _ATTRIBUTE not in vars(module) and team.size > 1:
        vars(module)[_ATTRIBUTE] = True
        module.register_forward_pre_hook(_Summer(team, before_first_use, on_sum, surely_partial))


class _Summer:
    """Hooks the parameters from a forward, because loading and FSDP replace those that exist when sharding."""

    def __init__(
        self,
        team: Team,
        before_first_use: Callable[[], None] | None,
        on_sum: Callable[[Tensor], object] | None,
        surely_partial: bool,
    ) -> None:
        self._team = team
        self._before_first_use = before_first_use
        self._on_sum = on_sum
        self._is_partial: bool | None = True if surely_partial else None
        self._seen: dict[str, Tensor] = {}
        self._judged_after_accumulation: set[str] = set()
        self._verdicts: dict[str, bool | None] = {}

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        if not torch.is_grad_enabled():
            return
        for name, parameter in module._parameters.items():
            if parameter is not None and parameter.requires_grad and self._seen.get(name) is not parameter:
                self._hook(name, parameter)

    @torch.compiler.disable
    def _hook(self, name: str, parameter: Tensor) -> None:
        self._seen[name] = parameter
        if isinstance(parameter, DTensor):  # It completes its own gradient.
            return
        if self._before_first_use is not None:
            self._before_first_use()
        if self._verdicts.setdefault(name, self._is_partial) is None and parameter._post_accumulate_grad_hooks:
            self._judged_after_accumulation.add(name)
            parameter.register_post_accumulate_grad_hook(functools.partial(self._after_accumulation, name))
        parameter.register_hook(functools.partial(self._before_accumulation, name, weakref.proxy(parameter)))

    def _before_accumulation(self, name: str, parameter: Tensor, gradient: Tensor) -> Tensor:
        if self._verdicts[name] is None and name not in self._judged_after_accumulation:
            self._verdicts[name] = self._differs_between_ranks(gradient)
            if self._verdicts[name] is None:  # Zeros stay zeros, and an overflow must reach every rank.
                return self._sum(parameter, gradient)
        return self._sum(parameter, gradient) if self._verdicts[name] else gradient

    def _after_accumulation(self, name: str, parameter: Tensor) -> None:
        if self._verdicts[name] is not None:
            return
        if parameter.grad is not None:
            self._verdicts[name] = self._differs_between_ranks(parameter.grad)
            if self._verdicts[name] is not False:
                parameter.grad.copy_(self._sum(parameter, parameter.grad))
        elif self._differs_between_ranks(parameter.detach()):
            raise RuntimeError(
                "a hook stepped a parameter that all heads share, such as q_norm's, with only this rank's part of its "
                "gradient. All-reduce the gradient over the tensor-parallel group in that hook first."
            )

    def _differs_between_ranks(self, tensor: Tensor) -> bool | None:
        """`None` if zeros or overflow hide the answer."""
        everyones = [tensor.new_empty(tensor.shape) for _ in range(self._team.size)]
        dist.all_gather(everyones, tensor.detach().contiguous(), group=self._team.group)
        stacked = torch.stack(everyones)
        if not stacked.isfinite().all():
            return None
        return bool((stacked != stacked[0]).any()) if stacked.any() else None

    def _sum(self, parameter: Tensor, gradient: Tensor) -> Tensor:
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total, group=self._team.group)
        if self._on_sum is not None:
            self._on_sum(parameter)
        return total

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_seen": {}, "_judged_after_accumulation": set()}  # A copied parameter has no hooks.
