"""Completes the gradient of a parameter that every rank holds but uses only for its own heads.

A careful script sums that gradient itself, anywhere between backward and the step. So once an optimizer holds the
parameter, our sum comes last: at the clip or the step. With no optimizer, or one whose steps we cannot precede, there
is no such moment, and each backward's contribution is summed before it is added to `.grad`.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from safe_modules._runtime.events import Reporter, no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.partial_gradient import PartialGradient, differs_between_ranks, forward_begins

_modules: Slot[bool] = Slot("shared_modules")
"""Those whose gradients the script may sum itself."""


def sum_gradients(
    module: nn.Module,
    team: Team,
    before_first_use: Callable[[], object] | None = None,
    on_sum: Callable[[Tensor], object] | None = None,
    surely_partial: bool = False,
) -> None:
    """With `surely_partial`, no script would sum them itself, so they are always summed in backward."""
    if team.size > 1 and not _summers_of(module):
        module.register_forward_pre_hook(_Summer(team, before_first_use, on_sum, surely_partial))
        if not surely_partial:
            _modules.set(module, True)


def _summers_of(module: nn.Module) -> list[_Summer]:
    return [hook for hook in module._forward_pre_hooks.values() if isinstance(hook, _Summer)]


def optimizer_takes(parameters: Iterable[Tensor]) -> None:
    for shared, parameter in _shared_among(parameters):
        shared.wait_for_steps(parameter)


def before_use(parameters: Iterable[Tensor]) -> None:
    """Before a clip or a step. It is a collective."""
    for shared, parameter in _shared_among(parameters):
        with no_way_back():
            shared.sum_accumulated(parameter)


def before_unscaling(parameters: Iterable[Tensor]) -> None:
    """An overflow in one rank's part must make all of them skip the step. The script may yet sum the parts."""
    for shared, parameter in _shared_among(parameters):
        with no_way_back():
            shared.spread_overflow(parameter)


def before_closure(parameters: Iterable[Tensor]) -> bool:
    """Returns whether any is shared. The step may use the gradients that are there, as sharpness-aware ones do."""
    found = list(_shared_among(parameters))
    before_use(parameter for shared, parameter in found if shared.is_left_to_us)
    return bool(found)


def before_norm(gradients: Iterable[Tensor]) -> None:
    parameters = (each for module, _ in _modules.items() for each in module._parameters.values() if each is not None)
    owners = {id(each.grad): each for each in parameters}
    before_use(owners[id(each)] for each in gradients if id(each) in owners)


def _shared_among(parameters: Iterable[Tensor]) -> Iterator[tuple[_Shared, Tensor]]:
    """In the order of sharding. The script's own may differ between ranks, as when it comes from a set."""
    modules = [module for module, _ in _modules.items()]
    wanted = set(map(id, parameters if modules else ()))
    for module in modules:
        for summer, (name, parameter) in itertools.product(_summers_of(module), module._parameters.items()):
            if id(parameter) in wanted:
                wanted.remove(id(parameter))
                yield summer.shared(name), parameter


class _Summer:
    """Hooks the parameters from a forward, because loading and FSDP replace those that exist when sharding."""

    def __init__(
        self,
        team: Team,
        before_first_use: Callable[[], object] | None,
        on_sum: Callable[[Tensor], object] | None,
        surely_partial: bool,
    ) -> None:
        self._team, self._before_first_use, self._on_sum = team, before_first_use, on_sum
        self._is_partial = surely_partial
        self._shared: dict[str, _Shared] = {}

    def shared(self, name: str) -> _Shared:
        if name not in self._shared:
            self._shared[name] = _Shared(self._team, self._before_first_use, self._on_sum, self._is_partial)
        return self._shared[name]

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        forward_begins()
        if not torch.is_grad_enabled():
            return
        for name, parameter in module._parameters.items():
            if parameter is None or not parameter.requires_grad:
                continue
            shared = self._shared.get(name)
            if shared is not None and shared.waits:
                if not torch.compiler.is_compiling():
                    shared.reopen()
            elif shared is None or shared.hooked is not parameter:
                self._hook(name, parameter)

    @torch.compiler.disable
    def _hook(self, name: str, parameter: Tensor) -> None:
        self.shared(name).hook(parameter)

    def __getstate__(self) -> dict[str, Any]:
        module = next((each for each, _ in _modules.items() if self in _summers_of(each)), None)
        return {**vars(self), "_shared": {}, "module": module}  # A copied parameter has no hooks.

    def __setstate__(self, state: dict[str, Any]) -> None:
        if (module := state.pop("module", None)) is not None:
            _modules.set(module, True)
        vars(self).update(state, _shared={})


class _Shared:
    """One parameter. Under FSDP, the optimizer holds a shard of it, and a forward sees another tensor."""

    def __init__(
        self,
        team: Team,
        before_first_use: Callable[[], object] | None,
        on_sum: Callable[[Tensor], object] | None,
        surely_partial: bool,
    ) -> None:
        self._team, self._before_first_use, self._on_sum = team, before_first_use, on_sum
        self._gradient = PartialGradient(team, surely_partial)
        self.hooked: Tensor | None = None  # Not weakly, or `Module.to` could not swap a DTensor's contents.
        self._is_judged_after_accumulation = False

        self.waits = False
        """The sum is made at the clip or the step, rather than in backward."""
        self._summed: Tensor | None = None
        """The parameter, if `.grad` holds a total that was made then."""
        self._version: int | None = None
        """The parameter's, at the first backward since."""

    @property
    def is_left_to_us(self) -> bool:
        return self._gradient.is_ours_to_sum is True

    def wait_for_steps(self, parameter: Tensor) -> None:
        if not self._spans_the_team(parameter):
            self.waits = True
            self._hook_held(parameter)

    def _hook_held(self, parameter: Tensor) -> None:
        if self.hooked is not parameter and parameter.requires_grad:
            self.hook(parameter)
            if isinstance(parameter, DTensor):  # FSDP2 calls this kind, also where the forward is compiled.
                parameter.register_post_accumulate_grad_hook(self._forget)

    def _spans_the_team(self, parameter: Tensor) -> bool:
        """Such a DTensor completes its own gradient."""
        members = set(dist.get_process_group_ranks(self._team.group))
        return isinstance(parameter, DTensor) and members <= set(parameter.device_mesh.mesh.flatten().tolist())

    # At the clip or the step.

    @torch.no_grad()
    def sum_accumulated(self, parameter: Tensor) -> None:
        self._version = None
        if not self.waits or self._summed is not None or parameter.grad is None or self._spans_the_team(parameter):
            return
        self._hook_held(parameter)
        gradient = _local(parameter.grad)  # A rank's peers in the team hold the same shard of it.
        if gradient.numel() and (total := self._total_of(parameter, gradient)) is not None:
            gradient.copy_(total)
            self._summed = parameter
            self._gradient.step_has_passed()

    @torch.no_grad()
    def spread_overflow(self, parameter: Tensor) -> None:
        is_partial = self.waits and self._summed is None and self._gradient.is_ours_to_sum is not False
        if is_partial and parameter.grad is not None and not self._spans_the_team(parameter):
            self._agree()
            _local(parameter.grad).sub_(self._gradient.sum_of(_local(parameter.grad) * 0).abs())

    @torch.no_grad()
    def reopen(self) -> None:
        """More may be added to a total that has not been zeroed. The next sum must count it once."""
        parameter, self._summed = self._summed, None
        if parameter is not None and parameter.grad is not None and self._team.rank and self._gradient.is_ours_to_sum:
            _local(parameter.grad).zero_()

    def _forget(self, _: Tensor) -> None:
        self._summed = None

    def _has_missed_a_step(self, parameter: Tensor) -> bool:
        """A compiled step calls no hook, and a script may update the weights by hand."""
        if self._version is None:
            self._version = parameter._version
        if self._version == parameter._version or self._gradient.is_ours_to_sum is False:
            return False
        if differs_between_ranks(parameter, self._team):
            Reporter().warn(
                "a parameter that all heads share, such as q_norm's, was updated with only this rank's part of its "
                "gradient, so the ranks' copies now differ. Later gradients are summed. To have the first one summed "
                "too, call clip_grad_norm_ before the update, or run the first step uncompiled."
            )
        return True

    # In backward.

    def hook(self, parameter: Tensor) -> None:
        self.hooked = parameter
        if isinstance(parameter, DTensor):  # It completes its own gradient, or is FSDP2's shard.
            return
        if self._gradient.is_ours_to_sum is None and parameter._post_accumulate_grad_hooks:
            self._is_judged_after_accumulation = True
            parameter.register_post_accumulate_grad_hook(self._after_accumulation)
        parameter.register_hook(self._before_accumulation)

    def _before_accumulation(self, gradient: Tensor) -> Tensor | None:
        parameter: Any = self.hooked
        if self.waits:
            self.reopen()
            self.waits = not self._has_missed_a_step(parameter)
        if self.waits or (self._is_judged_after_accumulation and self._gradient.is_ours_to_sum is None):
            return None
        accumulated = parameter.grad if parameter.is_leaf and self._gradient.is_watched else None
        total = self._total_of(parameter, gradient, accumulated)
        if self._gradient.is_watched and (accumulated is None or not accumulated.any()):
            self._gradient.step_has_passed()
        return total

    def _after_accumulation(self, parameter: Tensor) -> None:
        if self.waits or self._gradient.is_ours_to_sum is not None:
            return
        if parameter.grad is not None:
            if (total := self._total_of(parameter, parameter.grad)) is not None:
                parameter.grad.copy_(total)
        elif differs_between_ranks(parameter, self._team):
            raise RuntimeError(
                "a hook stepped a parameter that all heads share, such as q_norm's, with only this rank's part of its "
                "gradient. All-reduce the gradient over the tensor-parallel group in that hook first."
            )

    def _agree(self) -> None:
        if self._before_first_use is not None:
            self._before_first_use()
            self._before_first_use = None

    def _total_of(self, parameter: Tensor, gradient: Tensor, accumulated: Tensor | None = None) -> Tensor | None:
        self._agree()
        total = self._gradient.total_of(gradient, accumulated)
        if total is not None and self._on_sum is not None:
            self._on_sum(parameter)
        return total


def _local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor
