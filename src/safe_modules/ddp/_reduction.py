"""Finishes a reduction for which this rank lacks gradients, and leaves `.grad` as one process would."""

from __future__ import annotations

from collections.abc import Collection, Sequence

import torch
from torch import Tensor

from safe_modules._runtime.ranks import Ranks
from safe_modules.ddp._deferred import DeferredGradients
from safe_modules.ddp._globally_unused import UnusedCount
from safe_modules.ddp._reducer import Reducer
from safe_modules.ddp._report import Report


class Reduction:
    def __init__(self, reducer: Reducer, count: UnusedCount | None, report: Report) -> None:
        self._reducer, self._parameters, self._count, self._report = reducer, reducer.parameters, count, report
        self._local_gradients: dict[int, Tensor] | None = {}
        """Under a comm hook, this rank's own, until it is known that the first step had only one backward."""

    def finish(self, pending: list[int], unused: list[int], deferred: DeferredGradients | None) -> bool:
        """Mark the `pending` gradients as ready. Returns whether every rank had unused parameters."""
        without_gradient = {index for index in unused if self._parameters[index].grad is None}
        self._run(pending, bool(unused), deferred)
        if not unused:
            return False
        is_used = self._is_used_anywhere([index not in without_gradient for index in range(len(self._parameters))])
        for index in without_gradient:
            if is_used is not None and not is_used[index]:
                self._parameters[index].grad = None
        return is_used is not None

    def _run(self, pending: list[int], has_unused: bool, deferred: DeferredGradients | None = None) -> None:
        must_wait = self._count is not None and self._count.before_reduction(has_unused)
        if pending:
            self._reducer.mark_ready(pending, deferred)
        for device in {self._parameters[n].device for n in (0, -1)} - {torch.device("cpu")} if must_wait else ():
            torch.accelerator.current_stream(device).synchronize()
        self._reducer.forget_arrivals()

    def _is_used_anywhere(self, is_used_here: list[bool]) -> Sequence[int] | None:
        """`None` unless every rank had unused parameters, since only then do all come here."""
        ranks = Ranks.of(self._reducer.ddp().process_group)
        if self._count is not None and not self._count.has_all_ranks(ranks):
            return None
        return ranks.largest(is_used_here, self._parameters[0].device)

    # After a backward that raised, and whose error the script caught.

    def check_can_abandon(self, pending: list[int]) -> None:
        if not pending:
            raise self._report.cannot_go_on("it came after the last gradient, when the reducer could not be stopped")
        if self._reducer.has_comm_hook:
            raise self._report.cannot_go_on("the comm hook would be given the rest of a step that was abandoned")
        if self._reducer.ddp().gradient_as_bucket_view and any(each.grad is not None for each in self._parameters):
            raise self._report.cannot_go_on(
                "with gradient_as_bucket_view=True, a reduction may still be writing to the gradients. "
                "Call zero_grad(set_to_none=True) before the next forward."
            )

    def abandon(self, pending: list[int], is_armed: bool) -> None:
        """Each rank may have launched another number of buckets, so each launches the rest, and drops the result."""
        kept = [parameter.grad for parameter in self._parameters]
        self._set_gradients([None] * len(kept))
        if not is_armed:
            self._reducer.arm()
        self._run(pending, has_unused=True)
        self._set_gradients(kept)
        # A rank that finished the step, even with unused parameters, has used some.
        is_used = self._is_used_anywhere([False] * len(kept))
        if is_used is None or any(is_used):
            raise self._report.cannot_go_on(
                "some ranks did not meet it, or met it before their first gradient, so they are in another step"
            )
        self._report.went_on_after_an_error()

    def _set_gradients(self, gradients: Sequence[Tensor | None]) -> None:
        for parameter, gradient in zip(self._parameters, gradients, strict=True):
            parameter.grad = gradient

    # A comm hook may sum, or keep state, so reducing one step twice is not the same as reducing it once.

    def keep_local_gradients(self, arrived: Collection[int]) -> None:
        """Before a step's first reduction."""
        if self._local_gradients is not None and len(arrived) < len(self._parameters):
            gradients = ((index, self._parameters[index].grad) for index in arrived)
            self._local_gradients = {n: g.detach().to("cpu", copy=True) for n, g in gradients if g is not None}
        else:
            self.drop_local_gradients()

    def restore_local_gradients(self, arrived: Collection[int]) -> None:
        """Before its second."""
        for index, gradient in (self._local_gradients or {}).items():
            if index not in arrived and (reduced := self._parameters[index].grad) is not None:
                reduced.detach().copy_(gradient)
        self.drop_local_gradients()

    def drop_local_gradients(self) -> None:
        self._local_gradients = None
