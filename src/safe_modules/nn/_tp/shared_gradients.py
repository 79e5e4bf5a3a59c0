"""Completes the gradient of a parameter that every rank holds but uses only for its own heads."""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from safe_modules._runtime.events import Reporter
from safe_modules.nn._tp.exchange import Team

_unconfirmed: weakref.WeakSet[_Summer] = weakref.WeakSet()
"""Those that have summed a gradient which the script may still sum itself, in its first step."""
_step_hooks: list[Any] = []


def sum_gradients(
    module: nn.Module,
    team: Team,
    before_first_use: Callable[[], object] | None = None,
    on_sum: Callable[[Tensor], object] | None = None,
    surely_partial: bool = False,
) -> None:
    """Sum each backward's contribution over the ranks, before it is added to `.grad`.

    A script may do that itself, in a hook or an autograd function. So unless `surely_partial`, the first gradient
    that is not zero decides: one that is already the same on every rank is left alone for good. A sum that the
    script makes after backward cannot be foreseen, so that is looked out for throughout the first step.
    """
    if team.size > 1 and not any(isinstance(hook, _Summer) for hook in module._forward_pre_hooks.values()):
        module.register_forward_pre_hook(_Summer(team, before_first_use, on_sum, surely_partial))


def before_all_reduce(group: dist.ProcessGroup, tensors: Any, options: Any = dist.ReduceOp.SUM) -> None:
    if _unconfirmed and getattr(options, "reduceOp", options) == dist.ReduceOp.SUM:
        for summer in list(_unconfirmed):
            summer.hand_over(group, tensors if isinstance(tensors, list) else [tensors])


def before_gradients_are_used() -> None:
    if not torch.compiler.is_compiling():
        for summer in list(_unconfirmed):
            summer.refuse_a_second_sum()


def _around_step(*_: Any) -> None:
    before_gradients_are_used()
    if not torch.compiler.is_compiling():
        for summer in list(_unconfirmed):
            summer.has_seen_a_step = True


class _Summer:
    """Hooks the parameters from a forward, because loading and FSDP replace those that exist when sharding."""

    def __init__(
        self,
        team: Team,
        before_first_use: Callable[[], object] | None,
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
        self._script_may_sum = not surely_partial
        self.has_seen_a_step = False
        self._left_in_grad: dict[str, Tensor] = {}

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
        if not self._verdicts[name]:
            return gradient
        total = self._sum(parameter, gradient)
        if self.has_seen_a_step and (parameter.grad is None or not parameter.grad.any()):
            self._confirm()  # A whole step has passed, whichever optimizer this parameter's is.
        if self._script_may_sum:
            self._expect(name, total.detach() + (0 if parameter.grad is None else parameter.grad.detach()))
        return total

    def _expect(self, name: str, gradient: Tensor) -> None:
        self._left_in_grad[name] = gradient
        _unconfirmed.add(self)
        if not _step_hooks:
            _step_hooks.append(register_optimizer_step_pre_hook(_around_step))
            _step_hooks.append(register_optimizer_step_post_hook(_around_step))

    def hand_over(self, group: dist.ProcessGroup, tensors: list[Tensor]) -> None:
        """If the script is about to sum one of our gradients, make that come out right, and leave it to the script."""
        for name, tensor in itertools.product(list(self._left_in_grad), tensors):
            if type(tensor) is Tensor and self._is_gradient(name, tensor) and self._is_summed_over(group):
                if self._team.rank:  # The total is then counted once.
                    tensor.detach().zero_()
                self._verdicts[name] = False
                del self._left_in_grad[name]

    def _is_gradient(self, name: str, tensor: Tensor) -> bool:
        total, gradient = self._left_in_grad.get(name), self._seen[name].grad
        if total is None or total.shape != tensor.shape:
            return False
        # The script may have moved it out of `.grad`, into a buffer of its own.
        return tensor.equal(total.to(tensor)) if gradient is None else gradient.data_ptr() == tensor.data_ptr()

    def _is_summed_over(self, group: dist.ProcessGroup) -> bool:
        return set(dist.get_process_group_ranks(self._team.group)) <= set(dist.get_process_group_ranks(group))

    def refuse_a_second_sum(self) -> None:
        """One made on a copy, as of flattened gradients, shows only in its result."""
        for name, total in self._left_in_grad.items():
            gradient, doubled = self._seen[name].grad, total.float() * self._team.size
            if gradient is not None and (gradient.float() - doubled).norm() < 0.02 * doubled.norm():
                raise Reporter().refusal(
                    f"the gradient of a parameter that all heads share, such as q_norm's, has become "
                    f"{self._team.size} times as large since backward. It was summed over the ranks there, so it "
                    "seems to have been summed twice. Drop the script's own sum, or turn ours off with "
                    "SAFE_MODULES_DISABLE=torch.parallelize-norm-gradients,transformers.tp-norm-gradients."
                )

    def _confirm(self) -> None:
        self._script_may_sum = self.has_seen_a_step = False
        self._left_in_grad.clear()
        _unconfirmed.discard(self)
        while _step_hooks and not _unconfirmed:
            _step_hooks.pop().remove()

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
        # A copied parameter has no hooks.
        return {**vars(self), "_seen": {}, "_judged_after_accumulation": set(), "_left_in_grad": {}}
