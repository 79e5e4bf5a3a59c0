"""The only place that uses the private methods of DDP's reducer."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel.distributed import DistributedDataParallel

_REDUCER_METHODS = (
    "_autograd_hook",
    "_check_reducer_finalized",
    "_rebuild_buckets",
    "get_backward_stats",
    "prepare_for_backward",
)
_PARAMETER_LISTERS = ("_build_params_for_reducer", "_build_parameters_for_reducer")


def check_available() -> None:
    """For the drop-in, which has no engine to check its names."""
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
    if len(parameters) != len(stamps(ddp)):
        raise RuntimeError("parameters were frozen or unfrozen after DDP was built, so its own list of them is lost")
    return parameters, sparse


def arm(ddp: Any) -> None:
    """Make the reducer expect one gradient for every parameter."""
    # As a forward would. After the first reduction this lays out the buckets, and a second must not come before it.
    if ddp.reducer._rebuild_buckets():
        ddp._has_rebuilt_buckets = True
    ddp.reducer.prepare_for_backward([])


def has_comm_hook(ddp: Any) -> bool:
    return bool(ddp._comm_hooks)


def holds_the_gradients(ddp: Any) -> bool:
    return bool(ddp.gradient_as_bucket_view)


def has_rebuilt_buckets(ddp: Any) -> bool:
    return bool(ddp._has_rebuilt_buckets)


def stamps(ddp: Any) -> list[int]:
    """When each gradient last arrived. One that changes has arrived; one that does not may, rarely, have too."""
    return ddp.reducer.get_backward_stats()


def is_waiting(ddp: Any) -> bool:
    """Whether the reducer has some gradients and still waits for others."""
    try:
        ddp.reducer._check_reducer_finalized()
    except RuntimeError:
        return True
    return False


def deliver(ddp: Any, indices: Iterable[int], before_each: Callable[[int], None]) -> None:
    """Hand these parameters' gradients to the reducer, zeros for `None`, and wait for the reduction to finish."""

    def mark_ready(_: Tensor) -> None:
        for index in indices:
            before_each(index)
            try:
                ddp.reducer._autograd_hook(index)
            except RuntimeError as error:
                if "ready only once" not in str(error):  # Which means that its stamp had only repeated.
                    raise

    # The reducer finishes in a callback of the autograd engine, so it needs a backward pass to be running.
    with torch.inference_mode(False):
        trigger = torch.zeros((), device="cpu", requires_grad=True)
        trigger.register_hook(mark_ready)
        trigger.backward()


def backend_of(group: Any, device: torch.device) -> Any:
    try:
        return group._get_backend(device)
    except (AttributeError, RuntimeError):
        return None


def collectives_so_far(group: Any, device: torch.device) -> int | None:
    """On this group, and all others with its kind of back end: NCCL needs one order across its communicators.

    `None` on a back end that does not count them. gloo, NCCL and their like do.
    """
    own = backend_of(group, device)
    others = (backend_of(each, device) for each in list(dist.distributed_c10d._world.pg_map) if each is not group)
    try:
        return sum(each._get_sequence_number_for_group() for each in (own, *others) if type(each) is type(own))
    except (AttributeError, RuntimeError):
        return None
