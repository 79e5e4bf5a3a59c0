"""One DDP module's steps: when its reducer is armed, and how a reduction that is short of gradients gets finished.

A step runs in one of two ways. *Live*, the reducer works exactly as on stock, and a short rank hands it the missing
gradients when backward ends. *Held*, the reducer is armed only when backward ends, and gets all the gradients then.
Live is right only if nothing else communicates during backward; docs/ddp.md says why.
"""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import operator
import weakref
from collections.abc import Collection, Iterator, Sequence
from typing import Any, Literal, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules._runtime.ranks import Ranks
from safe_modules.ddp import _reducer
from safe_modules.ddp._census import census_of
from safe_modules.ddp._graph import Arrivals, next_node_number, reaches
from safe_modules.ddp._held import BucketView, HeldGradients, finding_bucket_views
from safe_modules.ddp._late import LateGradients
from safe_modules.ddp._report import Report

_numbers = itertools.count()


class Forward(NamedTuple):
    """The step's latest forward pass."""

    thread: int = 0
    """The one whose backward will end the step."""

    nodes: range = range(0)
    """The numbers of the autograd nodes that the step's forwards created."""

    collectives: int = 0
    collectives_with_neighbours: int = 0
    follows_another_forward: bool = False


@dataclasses.dataclass
class HeldBackward:
    """What has been seen of a backward pass for which the reducer is not armed."""

    continues_step: bool
    collectives_before: int
    gradients: HeldGradients
    arrived: dict[int, None] = dataclasses.field(default_factory=dict)
    """In their order."""

    arrived_twice: bool = False


class Tracker:
    def __init__(
        self,
        ddp: Any,
        parameters: Sequence[Tensor],
        sparse: Sequence[bool],
        views: dict[int, BucketView],
        report: Report,
    ) -> None:
        self._ddp = weakref.ref(ddp)
        self._parameters, self._sparse, self._views = parameters, sparse, views
        self._report = report
        self.number = next(_numbers)
        """Modules reduce in the order in which they were built. That of their forwards may differ between ranks."""
        self.follows_another = False
        """It has shared a backward with an earlier module, so it is always held."""
        self._census = census_of(Ranks.of(ddp.process_group))
        self._has_group_alone: dict[int, bool] = {}
        """Whether backward has no other collectives, by the number of collectives in the forwards before it."""

        self.mode: Literal["live", "held", "reopened"] | None = None
        """`reopened`: the step was reduced while short, and a later backward may bring the rest."""
        self.forward = Forward()
        self._forward_start = (0, 0)
        self._stamps: list[int] = []
        self._missing: list[int] = []
        self._peers_will_follow = False
        self._before_first_reduction: dict[int, Tensor] | None = {}
        """Under a comm hook, this rank's own gradients, until it is known that the first step had one backward."""
        self.is_left_to_stock = False
        self.is_arming = False
        """The call that arms the reducer is ours, or one that we have let through."""
        self.is_in_forward = self.was_interrupted = False
        self.messages = 0
        """Sends and receives. NCCL leaves them out of its count, and yet runs them in order with it."""
        self.late = LateGradients(parameters, report, self._census)

        self._arrivals: Arrivals | None = None
        self._backward: HeldBackward | None = None

    @property
    def group(self) -> dist.ProcessGroup:
        return self._ddp().process_group  # type: ignore[union-attr]

    def collectives_so_far(self) -> int:
        return (_reducer.collectives_so_far(self.group, self._parameters[0].device) or 0) + self.messages

    def count_message(self, group: Any) -> None:
        device = self._parameters[0].device
        self.messages += type(_reducer.backend_of(group, device)) is type(_reducer.backend_of(self.group, device))

    def laying_out_buckets(self) -> contextlib.AbstractContextManager[None]:
        """Around a call in which the reducer may do so for the second time, which is the last."""
        if _reducer.holds_the_gradients(ddp := self._ddp()) and not _reducer.has_rebuilt_buckets(ddp):
            return finding_bucket_views(self._parameters, self._views)
        return contextlib.nullcontext()

    def _can_count_collectives(self) -> bool:
        return self._census is None or _reducer.collectives_so_far(self.group, self._parameters[0].device) is not None

    def close_step(self) -> None:
        """A new forward has begun, so no later backward belongs to the last step."""
        if self.mode == "reopened":
            self.mode, self._before_first_reduction = None, None
            self._report.confirm()

    def forward_begins(self) -> None:
        self._forward_start = next_node_number(), self.collectives_so_far()
        self.is_in_forward = True
        self.late.forward_begins()

    def forward_ended(self, neighbours: Sequence[Tracker], thread: int) -> bool:
        """Decide whether the step runs live. `neighbours` are the other armed modules."""
        first_node, collectives_before = self._forward_start
        nodes = range(first_node if self.mode is None else self.forward.nodes.start, next_node_number())
        collectives = self.collectives_so_far() - collectives_before
        with_neighbours = collectives + sum(other.forward.collectives for other in neighbours)
        self.forward = Forward(thread, nodes, collectives, with_neighbours, self.mode is not None)
        goes_first = not self.follows_another and all(other.mode != "live" for other in neighbours)
        may_be_live = goes_first and self._has_group_alone.get(with_neighbours)
        # An armed reducer cannot be disarmed, and a forward inside backward may be followed by its own backward.
        is_live = self.mode == "live" or may_be_live or torch._C._current_graph_task_id() != -1
        self.mode = "live" if is_live else "held"
        self._stamps = _reducer.stamps(self._ddp())
        self._watch_arrivals(not is_live)
        return bool(is_live)

    def leave_to_stock(self) -> None:
        self.mode = None
        self._watch_arrivals(False)

    @contextlib.contextmanager
    def arming(self) -> Iterator[None]:
        self.is_arming = True
        try:
            yield
        finally:
            self.is_arming = False

    def _arm(self) -> None:
        with self.arming(), self.laying_out_buckets():
            _reducer.arm(self._ddp())

    def _watch_arrivals(self, watch: bool) -> None:
        if watch and self._arrivals is None:
            self._arrivals = Arrivals(self._parameters, self._on_arrival)
        elif not watch and self._arrivals is not None:
            self._arrivals.remove()
            self._arrivals = None

    def _on_arrival(self, index: int) -> None:
        if (backward := self._backward) is None:
            if self.mode == "held":  # A backward that we were not told of must still be synchronised.
                self.mode = None
                self._arm()
            return
        if not backward.arrived and not self.forward.collectives_with_neighbours:
            # What the loss communicated came before any gradient, on every rank alike.
            backward.collectives_before = self.collectives_so_far()
        backward.arrived_twice |= index in backward.arrived
        backward.arrived[index] = None
        if self.mode == "held":
            backward.gradients.expect(index)

    def backward_begins(self, roots: Sequence[Any]) -> None:
        if self.mode != "live":
            self._watch_arrivals(True)
            continues_step = self.mode == "reopened" and reaches(roots, self.forward.nodes)
            self._backward = HeldBackward(
                continues_step, self.collectives_so_far(), HeldGradients(self._parameters, self._views)
            )

    def backward_failed(self) -> None:
        has_begun = self._backward is not None and bool(self._backward.arrived)
        self.was_interrupted = self.mode == "live" or (self.mode == "held" and has_begun)

    def backward_ended(self) -> None:
        if self._backward is not None:
            self._backward.gradients.close()
        self._backward = None

    def learn(self) -> bool:
        """Note whether a held backward saw other collectives. Only valid if no live module took part in it."""
        backward = self._backward
        if self.mode != "held" or backward is None or not backward.arrived:
            return False
        is_quiet = self._can_count_collectives() and self.collectives_so_far() == backward.collectives_before
        self.note_whether_alone(is_quiet and not backward.arrived_twice)
        return True

    def note_whether_alone(self, is_alone: bool) -> None:
        kind = self.forward.collectives_with_neighbours
        self._has_group_alone[kind] = is_alone and self._has_group_alone.get(kind, True)

    def _unstamped(self) -> tuple[list[int], bool]:
        """The gradients of a live step that may not have arrived, and whether some have and one surely has not."""
        stamps = _reducer.stamps(self._ddp())
        missing = list(itertools.compress(range(len(stamps)), map(operator.eq, stamps, self._stamps)))
        return missing, len(missing) < len(stamps) and any(self._parameters[n].grad is None for n in missing)

    def must_see_the_reducer_finish(self) -> bool:
        """Whether only that can tell a gradient that is missing from one whose stamp has repeated."""
        if self.mode != "live":
            return False
        missing, is_surely_short = self._unstamped()
        return bool(missing) and not is_surely_short

    def finish_live(self) -> bool:
        """Complete whatever the reducer itself began in this backward. Returns whether it began anything."""
        missing, is_surely_short = self._unstamped()
        # Asking the reducer costs an exception, so it is asked only when a stamp may merely have repeated.
        if missing and not (is_surely_short or _reducer.is_waiting(self._ddp())):
            if len(missing) == len(self._parameters):
                return False
            missing = []
        self.backward_ended()
        self._reduce(missing, missing)
        return True

    def finish_held(self) -> bool:
        """Returns whether it has reduced anything."""
        if (backward := self._backward) is not None:
            backward.gradients.put_back()
        self.backward_ended()
        if backward is None or not (backward.arrived or backward.continues_step):
            return False
        arrived, everything = backward.arrived, range(len(self._parameters))
        if self.mode == "reopened":
            # A backward of the bare module, perhaps on one rank alone, is no part of the step.
            if not (backward.continues_step or arrived.keys() <= set(self._missing)):
                return False
            if not self._peers_will_follow:
                if not arrived:
                    return False
                raise RuntimeError(
                    f"DDP cannot synchronise this backward, which reached {self._names(list(arrived))}: the step's "
                    "first backward skipped parameters on this rank but not on every rank, so the others take the "
                    "step to be over. Add the losses and call backward once."
                )
        if _reducer.has_comm_hook(self._ddp()):
            self._allow_for_comm_hook(arrived)
        missing = [n for n in (self._missing if self.mode == "reopened" else everything) if n not in arrived]
        self._arm()
        # In their order of arrival, from which the reducer lays out its buckets, as it would have on stock.
        self._reduce([*arrived, *(n for n in everything if n not in arrived)], missing, backward.gradients)
        return True

    def _allow_for_comm_hook(self, arrived: Collection[int]) -> None:
        """A hook may sum, or keep state, so reducing one step twice is not the same as reducing it once."""
        if self.mode == "reopened":
            for index, gradient in (self._before_first_reduction or {}).items():
                if index not in arrived and (reduced := self._parameters[index].grad) is not None:
                    reduced.detach().copy_(gradient)
            self._before_first_reduction, self.is_left_to_stock = None, True
            self._report.hook_ran_twice()
        elif self._before_first_reduction is not None and len(arrived) < len(self._parameters):
            gradients = ((index, self._parameters[index].grad) for index in arrived)
            self._before_first_reduction = {n: g.detach().to("cpu", copy=True) for n, g in gradients if g is not None}
        else:
            self._before_first_reduction = None

    def expect_late_gradients(self, is_graph_kept: bool) -> None:
        if self.mode is None and self._census is not None and (is_graph_kept or self.forward.follows_another_forward):
            self.late.watch(self.forward.nodes)

    def finish_interrupted(self) -> None:
        """At the forward after a backward that raised, which shows that the script caught the error.

        Each rank may have sent another number of buckets, so each sends the rest, and drops the result.
        """
        self.was_interrupted, ddp = False, self._ddp()
        is_held, kept = self.mode == "held", [parameter.grad for parameter in self._parameters]
        if not (is_held or _reducer.is_waiting(ddp)):
            return
        missing = list(reversed(range(len(kept)))) if is_held else self._unstamped()[0]
        if not missing:
            raise self._report.cannot_go_on("it came after the last gradient, when the reducer could not be stopped")
        if _reducer.has_comm_hook(ddp):
            raise self._report.cannot_go_on("the comm hook would be given the rest of a step that was abandoned")
        if _reducer.holds_the_gradients(ddp) and any(gradient is not None for gradient in kept):
            raise self._report.cannot_go_on(
                "with gradient_as_bucket_view=True, a reduction may still be writing to the gradients. "
                "Call zero_grad(set_to_none=True) before the next forward."
            )
        self._set_gradients([None] * len(kept))
        if is_held:
            self._arm()
        self._complete_reduction(missing, is_short=True)
        self._set_gradients(kept)
        # A rank that finished the step, and was short in it, has used some parameter.
        is_used_anywhere = self._compare_notes([False] * len(kept))
        if is_used_anywhere is None or any(is_used_anywhere):
            raise self._report.cannot_go_on(
                "some ranks did not meet it, or met it before their first gradient, so they are in another step"
            )
        self._report.went_on_after_an_error()

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    def _reduce(self, undelivered: list[int], missing: list[int], held: HeldGradients | None = None) -> None:
        if self.mode == "reopened":
            self._report.withdraw()
        self._missing = missing
        without_gradient = {index for index in missing if self._parameters[index].grad is None}
        self._complete_reduction(undelivered, bool(missing), held)
        self.late.were_averaged()
        if missing:
            self._peers_will_follow = self._restore_none(without_gradient)
            self.mode = "reopened"
            self._report.suspect(lambda: self._names(missing))

    def _complete_reduction(self, undelivered: list[int], is_short: bool, held: HeldGradients | None = None) -> None:
        self.mode, self.was_interrupted = None, False
        must_wait = False
        if self._census is not None:
            self._census.reductions += 1
            # Only when the reduction has finished have the short ranks surely signed in, and is the token ours.
            must_wait = is_short or self._census.reductions == 1
            if is_short:
                self._census.sign_in()
        if undelivered:
            self._deliver(undelivered, held)
        for device in {self._parameters[n].device for n in (0, -1)} - {torch.device("cpu")} if must_wait else ():
            torch.accelerator.current_stream(device).synchronize()
        self._stamps = _reducer.stamps(self._ddp())

    def _compare_notes(self, is_used: list[bool]) -> Sequence[int] | None:
        """Which parameters any rank used, or `None` unless every rank was short."""
        ranks = Ranks.of(self.group)
        if self._census is not None and not self._census.all_were_short(ranks):
            return None
        return ranks.largest(is_used, self._parameters[0].device)

    def _restore_none(self, without_gradient: set[int]) -> bool:
        """For the parameters that no rank used. Returns whether every rank was short."""
        is_used = [index not in without_gradient for index in range(len(self._parameters))]
        if (is_used_anywhere := self._compare_notes(is_used)) is None:
            return False
        for index in without_gradient:
            if not is_used_anywhere[index]:
                self._parameters[index].grad = None
        return True

    def _deliver(self, indices: list[int], held: HeldGradients | None) -> None:
        for parameter in (self._parameters[index] for index in indices if self._sparse[index]):
            if parameter.grad is None:  # The reducer has no zeros of its own for these.
                parameter.grad = (
                    parameter.new_empty(0, *parameter.shape[1:])
                    .to_sparse(1)
                    .sparse_resize_(parameter.shape, 1, parameter.dim() - 1)
                )
        _reducer.deliver(self._ddp(), indices, held.before_delivery if held else lambda index: None)

    def _names(self, indices: Sequence[int]) -> str:
        return self._report.names([self._parameters[index] for index in indices])

    def names_without_gradient(self) -> str:
        return self._names([index for index, parameter in enumerate(self._parameters) if parameter.grad is None])
