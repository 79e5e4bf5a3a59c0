"""Notices gradients that reach a DDP module after its step's last reduction, and so stay on their own rank.

They cannot be synchronised: one rank may make that backward alone, and its collective would find no partner. They do
no harm either if they are zeroed, or averaged by a later step's reduction. Nor if they are the same on all ranks, as a
regulariser's are. So the warning waits until they have been applied, and the next rank's weights are seen to differ.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safe_modules.ddp._census import Census
from safe_modules.ddp._graph import Arrivals, reaches
from safe_modules.ddp._report import Report

_unused_so_far: weakref.WeakSet[LateGradients] = weakref.WeakSet()


class LateGradients:
    def __init__(self, parameters: Sequence[Tensor], report: Report, census: Census | None) -> None:
        self._parameters, self._report, self._census = parameters, report, census
        self._nodes = range(0)
        self._version = 0
        self._arrivals: Arrivals | None = None
        self._versions_at_arrival: dict[int, int] = {}
        self._gradients: dict[int, weakref.ref[Tensor]] = {}
        self._applied: set[int] = set()
        self._steps_applied = 0
        self._comparison: tuple[list[Tensor], Callable[[], bool]] | None = None
        self._peers_have_given_theirs = False

    def watch(self, nodes: range) -> None:
        """The step has been reduced, and a backward can still run through these nodes of its forwards."""
        self._nodes, self._version = nodes, self._parameters[0]._version

    def backward_begins(self, roots: Sequence[Any]) -> None:
        # Once the weights have changed, the graph is of no more use, and other models' passes are spared the walk.
        if self._nodes and self._parameters[0]._version == self._version and reaches(roots, self._nodes):
            self._arrivals = Arrivals(self._parameters, self._on_arrival)

    def backward_ended(self) -> None:
        if self._arrivals is not None:
            self._arrivals.remove()
            self._arrivals = None
            gradients = {index: self._parameters[index].grad for index in self._versions_at_arrival}
            self._gradients = {index: weakref.ref(each) for index, each in gradients.items() if each is not None}

    def _on_arrival(self, index: int) -> None:
        self._versions_at_arrival[index] = self._parameters[index]._version
        _unused_so_far.add(self)
        _watch_optimizers()

    def forward_begins(self) -> None:
        """A script that steps by hand shows only in the weights."""
        self._nodes = range(0)
        if self._versions_at_arrival:
            self._note([n for n, old in self._versions_at_arrival.items() if self._parameters[n]._version != old])
        if self._comparison is not None and self._peers_have_given_theirs:
            (weights, next_rank_agrees), self._comparison = self._comparison, None
            _fingerprint(weights[:1])  # Reading from the device waits for the reduction there.
            if not next_rank_agrees():
                self._report.stepped_unsynchronised(weights)
        if self._applied and self._census is not None:
            weights, self._applied = [self._parameters[index] for index in sorted(self._applied)], set()
            self._steps_applied += 1
            if self._steps_applied.bit_count() == 1:  # Ever more rarely, since it waits for the device.
                self._comparison = weights, self._census.compare(self._report.names(weights), _fingerprint(weights))
                self._peers_have_given_theirs = False

    def before_step(self, optimizer: torch.optim.Optimizer) -> None:
        stepped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        mine = [index for index in self._versions_at_arrival if self._parameters[index] in stepped]
        for index in mine:
            del self._versions_at_arrival[index]
        self._note([index for index in mine if self._is_still_there(index)])

    def _is_still_there(self, index: int) -> bool:
        gradient = self._parameters[index].grad
        is_the_same = gradient is not None and index in self._gradients and self._gradients[index]() is gradient
        return is_the_same and bool(gradient.any())  # type: ignore[union-attr]

    def _note(self, applied: list[int]) -> None:
        if applied:
            self._applied.update(applied)
            self._forget()

    def were_averaged(self) -> None:
        self._peers_have_given_theirs = True
        self._forget()

    def _forget(self) -> None:
        if self._versions_at_arrival:
            self._versions_at_arrival.clear()
            _unused_so_far.discard(self)


def _fingerprint(weights: Sequence[Tensor]) -> str:
    return repr([each.detach().abs().sum(dtype=torch.float32).item() for each in weights])


@functools.cache
def _watch_optimizers() -> None:
    """For good: a hook that is removed while an optimizer runs through them would break that loop."""

    def before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # Which makes gradients of its own.
        if not (has_closure or torch.compiler.is_compiling()):
            for each in list(_unused_so_far):
                each.before_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
