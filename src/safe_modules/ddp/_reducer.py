"""The only place that uses the private methods of DDP's reducer.

The reducer does not tell Python which gradients it has. A hook on each parameter would, but would enter Python once for
each in every healthy step. So this reads the times of arrival that the reducer keeps for its profiler. A time that has
changed proves an arrival. One that has not may, rarely, be the same by chance, and the reducer is then asked.
"""

from __future__ import annotations

import contextlib
import itertools
import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel.distributed import DistributedDataParallel

from safe_modules.ddp._deferred import BucketView, DeferredGradients, finding_bucket_views

_REDUCER_METHODS = (
    "_autograd_hook",
    "_check_reducer_finalized",
    "_rebuild_buckets",
    "get_backward_stats",
    "prepare_for_backward",
)
_PARAMETER_LISTERS = ("_build_params_for_reducer", "_build_parameters_for_reducer")


def check_available() -> None:
    """For the drop-in, which has no record to declare its names in."""
    missing = [f"Reducer.{name}" for name in _REDUCER_METHODS if not hasattr(dist.Reducer, name)]
    if not any(hasattr(DistributedDataParallel, name) for name in _PARAMETER_LISTERS):
        missing.append(f"DistributedDataParallel.{_PARAMETER_LISTERS[0]}")
    if not hasattr(dist.ProcessGroup, "_get_sequence_number_for_group"):
        missing.append("ProcessGroup._get_sequence_number_for_group")
    if missing:
        raise RuntimeError(f"this torch has no {', '.join(missing)}")


def list_parameters(ddp: Any) -> tuple[list[Tensor], list[bool]]:
    """The reducer's parameters in its order, and which expect sparse gradients, for a DDP that is already built."""
    parameters, sparse = next(getattr(ddp, name) for name in _PARAMETER_LISTERS if hasattr(ddp, name))()
    if len(parameters) != len(ddp.reducer.get_backward_stats()):
        raise RuntimeError("parameters were frozen or unfrozen after DDP was built, so its own list of them is lost")
    return parameters, sparse


class Reducer:
    """One DDP module's reducer, which knows each parameter by its index. It does not keep the module alive."""

    def __init__(
        self, ddp: Any, parameters: Sequence[Tensor], sparse: Sequence[bool], views: dict[int, BucketView]
    ) -> None:
        self.ddp: Callable[[], Any] = weakref.ref(ddp)
        self.parameters, self._sparse, self.views = parameters, sparse, views
        self._arrival_times: list[int] = []
        self.is_being_armed = False
        """The running call of `prepare_for_backward` is ours, or one that we have let through."""

    @property
    def has_comm_hook(self) -> bool:
        return bool(self.ddp()._comm_hooks)

    def laying_out_buckets(self) -> contextlib.AbstractContextManager[None]:
        """Around a call in which the reducer may do so for the second time, which is the last."""
        if self.ddp().gradient_as_bucket_view and not self.ddp()._has_rebuilt_buckets:
            return finding_bucket_views(self.parameters, self.views)
        return contextlib.nullcontext()

    @contextlib.contextmanager
    def being_armed(self) -> Iterator[None]:
        self.is_being_armed = True
        try:
            yield
        finally:
            self.is_being_armed = False

    def arm(self) -> None:
        """Make it expect one gradient for every parameter, as DDP's forward would."""
        ddp = self.ddp()
        with self.being_armed(), self.laying_out_buckets():
            # After the first reduction this lays out the buckets, and a second must not come before it.
            if ddp.reducer._rebuild_buckets():
                ddp._has_rebuilt_buckets = True
            ddp.reducer.prepare_for_backward([])

    def forget_arrivals(self) -> None:
        self._arrival_times = self.ddp().reducer.get_backward_stats()

    def not_arrived(self) -> list[int]:
        """The gradients that may not have arrived since `forget_arrivals`."""
        times = self.ddp().reducer.get_backward_stats()
        return list(itertools.compress(range(len(times)), map(operator.eq, times, self._arrival_times)))

    def is_surely_waiting(self, not_arrived: list[int]) -> bool:
        """Like `is_waiting`, which costs an exception, for where `.grad` already shows it."""
        return len(not_arrived) < len(self.parameters) and any(self.parameters[n].grad is None for n in not_arrived)

    def is_waiting(self) -> bool:
        """Whether it has some gradients, and still waits for others."""
        try:
            self.ddp().reducer._check_reducer_finalized()
        except RuntimeError:
            return True
        return False

    def mark_ready(self, indices: list[int], deferred: DeferredGradients | None) -> None:
        """Hand it these parameters' gradients, zeros for `None`, and wait for the reduction to finish."""
        for parameter in (self.parameters[index] for index in indices if self._sparse[index]):
            if parameter.grad is None:  # The reducer has no zeros of its own for these.
                no_rows = parameter.new_empty(0, *parameter.shape[1:]).to_sparse(1)
                parameter.grad = no_rows.sparse_resize_(parameter.shape, 1, parameter.dim() - 1)

        def run_hooks(_: Tensor) -> None:
            for index in indices:
                if deferred is not None:
                    deferred.before_delivery(index)
                try:
                    self.ddp().reducer._autograd_hook(index)
                except RuntimeError as error:
                    # It had arrived, at the same time as in the last step. torch has no class for this error.
                    if "ready only once" not in str(error):
                        raise

        # The reducer finishes in a callback of the autograd engine, so it needs a backward pass to be running.
        with torch.inference_mode(False):
            trigger = torch.zeros((), device="cpu", requires_grad=True)
            trigger.register_hook(run_hooks)
            trigger.backward()
