"""Follows one DDP module through each step.

               forward, if it may overlap
          +-------------------------------->  OVERLAPPED  --+
          |                                                 |  backward ends, and   +-- all arrived -->  IDLE
    IDLE -+                                                 +--------------------->-+
          |    any other forward                            |  the step is reduced  +-- otherwise ---->  INCOMPLETE
          +-------------------------------->  DEFERRED  ----+

    INCOMPLETE -- the next forward begins -->  IDLE
    INCOMPLETE -- another backward through the same forward ends -->  the step is reduced again, as above

A forward under `no_sync()` changes no state. If backward raises, the state stays, and the next forward abandons the
step.
"""

from __future__ import annotations

import dataclasses
import enum
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch

from safe_modules._runtime.ranks import Ranks
from safe_modules.ddp._deferred import DeferredGradients
from safe_modules.ddp._globally_unused import unused_count_of
from safe_modules.ddp._graph import Arrivals, next_node_number, reaches
from safe_modules.ddp._overlap import Overlap
from safe_modules.ddp._reducer import Reducer
from safe_modules.ddp._reduction import Reduction
from safe_modules.ddp._report import Report
from safe_modules.ddp._unaveraged import LateGradients

_numbers = itertools.count()


class State(enum.Enum):
    IDLE = enum.auto()
    """No backward is awaited."""

    OVERLAPPED = enum.auto()
    """The reducer is armed, and works as it does unpatched. When backward ends, it is given what is missing."""

    DEFERRED = enum.auto()
    """The reducer is not armed until backward ends, and is given all the gradients then."""

    INCOMPLETE = enum.auto()
    """The step was reduced with unused parameters. A second backward, as of another loss, may still reach them."""


class Step(NamedTuple):
    """What the latest step's forwards have shown."""

    thread: int = 0
    """The one whose backward will end the step."""

    nodes: range = range(0)
    """The numbers of the autograd nodes that its forwards created."""

    has_several_forwards: bool = False


class Unused(NamedTuple):
    """What the latest reduction lacked."""

    indices: list[int]
    on_every_rank: bool


@dataclasses.dataclass
class UnarmedBackward:
    """What has been seen of a running backward pass for which the reducer is not armed."""

    continues_step: bool
    gradients: DeferredGradients
    arrived: dict[int, None] = dataclasses.field(default_factory=dict)
    """In their order."""

    arrived_twice: bool = False


class Tracker:
    def __init__(self, reducer: Reducer, report: Report) -> None:
        count = unused_count_of(Ranks.of(reducer.ddp().process_group))
        self.reducer, self.report = reducer, report
        self.overlap = Overlap(reducer, has_peers=count is not None)
        self.late = LateGradients(reducer.parameters, report, count)
        self._reduction = Reduction(reducer, count, report)
        self.number = next(_numbers)
        """Modules reduce in the order in which they were built. That of their forwards may differ between ranks."""

        self.state = State.IDLE
        self.step = Step()
        self.is_in_forward = self.is_left_unpatched = self._was_interrupted = False
        self._first_node = 0
        self._unused = Unused([], False)
        self._arrivals: Arrivals | None = None
        self._backward: UnarmedBackward | None = None

    @property
    def awaits_backward(self) -> bool:
        return self.state in (State.OVERLAPPED, State.DEFERRED)

    # Forward.

    def close_step(self) -> None:
        """A new forward has begun, so no later backward belongs to the last step."""
        if self.state is State.INCOMPLETE:
            self.state = State.IDLE
            self._reduction.drop_local_gradients()
            self.report.confirm()

    def abandon_interrupted_step(self) -> None:
        """A forward after a backward that raised shows that the script caught the error."""
        was_interrupted, self._was_interrupted = self._was_interrupted, False
        is_armed = self.state is not State.DEFERRED
        if was_interrupted and (not is_armed or self.reducer.is_waiting()):
            pending = self.reducer.not_arrived() if is_armed else list(reversed(range(len(self.reducer.parameters))))
            self._reduction.check_can_abandon(pending)
            self.state = State.IDLE
            self._reduction.abandon(pending, is_armed)

    def forward_begins(self) -> None:
        self.is_in_forward, self._first_node = True, next_node_number()
        self.overlap.forward_begins()
        self.late.forward_begins()

    def forward_ended(self, others: Sequence[Tracker], thread: int) -> None:
        """`others` are the modules that await a backward too. Only one of them all may overlap."""
        is_first = self.state is State.IDLE
        nodes = range(self._first_node if is_first else self.step.nodes.start, next_node_number())
        self.step = Step(thread, nodes, has_several_forwards=not is_first)
        may_overlap = self.overlap.forward_ended([other.overlap for other in others])
        may_overlap = may_overlap and all(other.state is not State.OVERLAPPED for other in others)
        # An armed reducer cannot be disarmed, and a forward inside backward may be followed by its own backward.
        must_overlap = self.state is State.OVERLAPPED or torch._C._current_graph_task_id() != -1
        self.state = State.OVERLAPPED if may_overlap or must_overlap else State.DEFERRED
        self.reducer.forget_arrivals()
        self._watch_arrivals(self.state is State.DEFERRED)

    def leave_step_to_ddp(self) -> None:
        self.state = State.IDLE
        self._watch_arrivals(False)

    # Backward.

    def backward_begins(self, roots: Sequence[Any]) -> None:
        if self.state is not State.OVERLAPPED:
            self._watch_arrivals(True)
            self.overlap.backward_begins()
            self._backward = UnarmedBackward(
                continues_step=self.state is State.INCOMPLETE and reaches(roots, self.step.nodes),
                gradients=DeferredGradients(self.reducer.parameters, self.reducer.views),
            )

    def _watch_arrivals(self, watch: bool) -> None:
        if watch and self._arrivals is None:
            self._arrivals = Arrivals(self.reducer.parameters, self._on_arrival)
        elif not watch and self._arrivals is not None:
            self._arrivals.remove()
            self._arrivals = None

    def _on_arrival(self, index: int) -> None:
        if (backward := self._backward) is None:
            if self.state is State.DEFERRED:  # A backward that we were not told of must still be synchronised.
                self.state = State.IDLE
                self.reducer.arm()
            return
        if not backward.arrived:
            self.overlap.first_gradient_arrives()
        backward.arrived_twice |= index in backward.arrived
        backward.arrived[index] = None
        if self.state is State.DEFERRED:
            backward.gradients.expect(index)

    def backward_failed(self) -> None:
        has_begun = self._backward is not None and bool(self._backward.arrived)
        self._was_interrupted = self.state is State.OVERLAPPED or (self.state is State.DEFERRED and has_begun)

    def backward_ended(self) -> None:
        if self._backward is not None:
            self._backward.gradients.close()
        self._backward = None

    def learn_whether_to_overlap(self) -> bool:
        """From a deferred backward in which no module overlapped. Returns whether this was one."""
        backward = self._backward
        if self.state is not State.DEFERRED or backward is None or not backward.arrived:
            return False
        self.overlap.learn(self.overlap.was_backward_quiet() and not backward.arrived_twice)
        return True

    # Reduction.

    def must_see_the_reducer_finish(self) -> bool:
        """Whether only that can tell a gradient that is missing from one whose time of arrival has repeated."""
        unused = self.reducer.not_arrived() if self.state is State.OVERLAPPED else []
        return bool(unused) and not self.reducer.is_surely_waiting(unused)

    def finish_overlapped(self) -> bool:
        """Finish whatever the reducer itself began in this backward. Returns whether it began anything."""
        unused = self.reducer.not_arrived()
        if unused and not (self.reducer.is_surely_waiting(unused) or self.reducer.is_waiting()):
            if len(unused) == len(self.reducer.parameters):
                return False
            unused = []
        self.backward_ended()
        self._reduce(unused, unused)
        return True

    def finish_deferred(self) -> bool:
        """Reduce what an unarmed backward has left. Returns whether there was anything."""
        if (backward := self._backward) is not None:
            backward.gradients.put_back()
        self.backward_ended()
        if backward is None or not (backward.arrived or backward.continues_step):
            return False
        is_second = self.state is State.INCOMPLETE
        if is_second and not self._may_reduce_again(backward):
            return False
        arrived, everything = backward.arrived, range(len(self.reducer.parameters))
        if self.reducer.has_comm_hook and is_second:
            self._reduction.restore_local_gradients(arrived)
            self.is_left_unpatched = True
            self.report.hook_ran_twice()
        elif self.reducer.has_comm_hook:
            self._reduction.keep_local_gradients(arrived)
        unused = [n for n in (self._unused.indices if is_second else everything) if n not in arrived]
        self.reducer.arm()
        # In their order of arrival, from which the reducer lays out its buckets, as it would have unpatched.
        self._reduce([*arrived, *(n for n in everything if n not in arrived)], unused, backward.gradients)
        return True

    def _may_reduce_again(self, backward: UnarmedBackward) -> bool:
        # A backward of the bare module, perhaps on one rank alone, is no part of the step.
        if not (backward.continues_step or backward.arrived.keys() <= set(self._unused.indices)):
            return False
        if backward.arrived and not self._unused.on_every_rank:
            raise RuntimeError(
                f"DDP cannot synchronise this backward, which reached {self._names(list(backward.arrived))}: the "
                "step's first backward skipped parameters on this rank but not on every rank, so the others take the "
                "step to be over. Add the losses and call backward once."
            )
        return self._unused.on_every_rank

    def _reduce(self, pending: list[int], unused: list[int], deferred: DeferredGradients | None = None) -> None:
        if self.state is State.INCOMPLETE:
            self.report.withdraw()
        self.state, self._was_interrupted = State.IDLE, False  # First, since the reducer is run from a backward.
        self._unused = Unused(unused, self._reduction.finish(pending, unused, deferred))
        self.late.were_averaged()
        if unused:
            self.state = State.INCOMPLETE
            self.report.suspect(lambda: self._names(unused))

    def expect_late_gradients(self, is_graph_kept: bool) -> None:
        if self.state is State.IDLE and (is_graph_kept or self.step.has_several_forwards):
            self.late.expect(self.step.nodes)

    def _names(self, indices: Sequence[int]) -> str:
        return self.report.names([self.reducer.parameters[index] for index in indices])
