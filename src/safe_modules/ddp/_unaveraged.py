"""Notices an optimizer's step on gradients that DDP has not averaged, after which the ranks drift apart.

They cannot be averaged afterwards: one rank may have made them alone, and its collective would find no partner. So this
only warns. `Watch.at_step` is the test, and each subclass knows one way in which a gradient gets past the reducer.
"""

from __future__ import annotations

import abc
import functools
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from safe_modules._runtime.events import Reporter, listing
from safe_modules.ddp._globally_unused import UnusedCount
from safe_modules.ddp._graph import Arrivals, next_node_number, reaches
from safe_modules.ddp._report import Report


def _parameters_of(optimizer: Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


class Watch(abc.ABC):
    """Over one DDP module."""

    _looks_left: float = 8
    """A look at the gradients waits for the device. An idle model whose gradients stay zero gets only so many."""

    def at_step(self, optimizer: Optimizer, watches: Sequence[Any] = ()) -> None:
        """`watches` are all those of this kind, since another DDP module may average a parameter of this one."""
        if self._looks_left and (suspects := self._suspects(optimizer, watches)):
            stepped = [each for each in _parameters_of(optimizer) if id(each) in suspects and each.grad is not None]
            if self._is_evidence([each.grad for each in stepped]):
                self._found(stepped)
            else:
                self._looks_left -= bool(stepped)

    def _is_evidence(self, gradients: list[Any]) -> bool:
        return any(each.is_sparse or each.any() for each in gradients)  # Checkpoint code steps on zeros.

    @abc.abstractmethod
    def _suspects(self, optimizer: Optimizer, watches: Sequence[Any]) -> Collection[int]:
        """The ids of the parameters whose gradients, if they have any, were not averaged."""

    @abc.abstractmethod
    def _found(self, parameters: list[Tensor]) -> None: ...


class BypassedForward(Watch):
    """Only DDP's own forward arms the reducer, and the script has called the inner module."""

    def __init__(self, reduced: Sequence[Tensor], reporter: Reporter) -> None:
        self._reduced, self._reporter = set(map(id, reduced)), reporter
        self._has_run = self._was_bypassed = False
        self._nodes_at_step: dict[int, int] = {}
        """For each optimizer that has stepped since the last forward: autograd's count of nodes at that step."""

    def note_forward(self) -> None:
        self._has_run = True
        self._nodes_at_step.clear()

    def note_step(self, optimizer: Optimizer) -> None:
        """A second step on the same gradients has built no graph in between."""
        previous = self._nodes_at_step.get(id(optimizer))
        nodes = self._nodes_at_step[id(optimizer)] = next_node_number()
        self._was_bypassed = not self._has_run if previous is None else previous != nodes

    def _suspects(self, optimizer: Optimizer, watches: Sequence[BypassedForward]) -> Collection[int]:
        averaged = (other._reduced for other in watches if not other._was_bypassed)
        return self._reduced.difference(*averaged) if self._was_bypassed else ()

    def _found(self, parameters: list[Tensor]) -> None:
        self._looks_left = 0
        self._reporter.warn(
            "the optimizer has stepped on gradients that did not come through DDP's forward, so they were not "
            "averaged. Unless you average them yourself, the ranks drift apart: call the DDP model, and not its "
            ".module."
        )


class UnknownParameters(Watch):
    """The reducer knows only the parameters that required a gradient when it was built."""

    def __init__(self, ddp: Any, reduced: Sequence[Tensor], reporter: Reporter) -> None:
        self._ddp: Any = weakref.proxy(ddp)
        self._reporter, self._reduced = reporter, set(map(id, reduced))
        self._settled = set(self._reduced)
        """With those that have been warned of, and those that are not this module's to average."""

    def _suspects(self, optimizer: Optimizer, watches: Sequence[UnknownParameters]) -> Collection[int]:
        new = [each for each in _parameters_of(optimizer) if id(each) not in self._settled]
        if not (trained := {id(each) for each in new if each.grad is not None}):
            return ()
        own = {id(each) for _, each in self._named() if id(each) in trained}
        own = own.difference(*(other._reduced for other in watches))
        self._settled |= trained - own
        return own

    def _is_evidence(self, gradients: list[Any]) -> bool:
        """Zeros too, as from a loss that is ramped up: the later ones will not be averaged either."""
        return bool(gradients)

    def _found(self, parameters: list[Tensor]) -> None:
        self._settled |= (found := set(map(id, parameters)))
        names = listing((name for name, each in self._named() if id(each) in found), 10)
        self._reporter.warn(
            f"DDP does not average the gradients of {names}, since it knows only what was trainable when it wrapped "
            "the model. Unless each rank is meant to have its own, wrap the model again."
        )

    def _named(self) -> list[tuple[str, Tensor]]:
        return [each for each in self._ddp.module.named_parameters() if each[0] not in self._ddp.parameters_to_ignore]


_with_late_gradients: weakref.WeakSet[LateGradients] = weakref.WeakSet()


class LateGradients(Watch):
    """A second backward has added to the gradients after the step's last reduction.

    That does no harm if they are zeroed, or averaged by a later step's reduction. Nor if they are the same on all
    ranks, as a regulariser's are. So the warning waits until the next rank's weights are seen to differ.
    """

    _looks_left = math.inf

    def __init__(self, parameters: Sequence[Tensor], report: Report, count: UnusedCount | None) -> None:
        self._parameters, self._report, self._count = parameters, report, count
        self._nodes = range(0)
        self._version = 0
        self._arrivals: Arrivals | None = None
        self._versions_at_arrival: dict[int, int] = {}
        self._gradients: dict[int, weakref.ref[Tensor]] = {}
        self._applied: set[Tensor] = set()
        self._steps_applied = 0
        self._comparison: tuple[list[Tensor], Callable[[], bool]] | None = None
        self._peers_have_given_theirs = False

    def expect(self, nodes: range) -> None:
        """The step has been reduced, and a backward can still run through these nodes of its forwards."""
        if self._count is not None:
            self._nodes, self._version = nodes, self._parameters[0]._version

    def backward_begins(self, roots: Sequence[Any]) -> None:
        # Once the weights have changed, the graph is of no more use, and other models' passes are spared the walk.
        if self._nodes and self._parameters[0]._version == self._version and reaches(roots, self._nodes):
            self._arrivals = Arrivals(self._parameters, self._on_arrival)

    def _on_arrival(self, index: int) -> None:
        self._versions_at_arrival[index] = self._parameters[index]._version
        _with_late_gradients.add(self)
        _watch_optimizers()

    def backward_ended(self) -> None:
        if self._arrivals is not None:
            self._arrivals.remove()
            self._arrivals = None
            gradients = {index: self._parameters[index].grad for index in self._versions_at_arrival}
            self._gradients = {index: weakref.ref(each) for index, each in gradients.items() if each is not None}

    def _suspects(self, optimizer: Optimizer, watches: Sequence[Any]) -> Collection[int]:
        stepped = set(_parameters_of(optimizer))
        late = [index for index in self._versions_at_arrival if self._parameters[index] in stepped]
        for index in late:
            del self._versions_at_arrival[index]
        still_there = (n for n in late if n in self._gradients and self._gradients[n]() is self._parameters[n].grad)
        return {id(self._parameters[index]) for index in still_there}

    def _found(self, parameters: list[Tensor]) -> None:
        self._applied.update(parameters)
        self._forget()

    def forward_begins(self) -> None:
        self._nodes = range(0)
        versions = ((self._parameters[index], old) for index, old in self._versions_at_arrival.items())
        if changed := [each for each, old in versions if each._version != old]:  # The script has stepped by hand.
            self._found(changed)
        if self._comparison is not None and self._peers_have_given_theirs:
            (weights, next_rank_agrees), self._comparison = self._comparison, None
            _fingerprint(weights[:1])  # Reading from the device waits for the reduction there.
            if not next_rank_agrees():
                self._report.stepped_unsynchronised(weights)
        if self._applied and self._count is not None:
            weights, self._applied = [each for each in self._parameters if each in self._applied], set()
            self._steps_applied += 1
            if self._steps_applied.bit_count() == 1:  # Ever more rarely, since it waits for the device.
                self._comparison = weights, self._count.compare(self._report.names(weights), _fingerprint(weights))
                self._peers_have_given_theirs = False

    def were_averaged(self) -> None:
        self._peers_have_given_theirs = True
        self._forget()

    def _forget(self) -> None:
        if self._versions_at_arrival:
            self._versions_at_arrival.clear()
            _with_late_gradients.discard(self)


def _fingerprint(weights: Sequence[Tensor]) -> str:
    return repr([each.detach().abs().sum(dtype=torch.float32).item() for each in weights])


@functools.cache
def _watch_optimizers() -> None:
    """For good: a hook that is removed while an optimizer runs through them would break that loop."""

    def before_step(optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        has_closure = any(map(callable, (*args[1:], *kwargs.values())))  # Which makes gradients of its own.
        if not (has_closure or torch.compiler.is_compiling()):
            for each in list(_with_late_gradients):
                each.at_step(optimizer)

    register_optimizer_step_pre_hook(before_step)
