"""What runs around DDP's forward and around every backward. Each function takes the stock one first."""

from __future__ import annotations

import contextlib
import sys
import threading
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safe_modules.ddp import _reducer
from safe_modules.ddp._report import Listener, Report
from safe_modules.ddp._tracker import Tracker
from safe_modules.ddp._untraced import untraced, untraced_itself

_trackers: weakref.WeakKeyDictionary[Any, Tracker] = weakref.WeakKeyDictionary()
_threads_in_backward: set[int] = set()


def track(ddp: Any, parameters: Sequence[Tensor], sparse: Sequence[bool], listener: Listener) -> None:
    if ddp in _trackers:
        _trackers[ddp].leave_to_stock()
    _trackers[ddp] = Tracker(ddp, parameters, sparse, Report(ddp.module, listener))


def is_tracked(ddp: Any) -> bool:
    return ddp in _trackers


@untraced
def adopt(ddp: Any, make_listener: Callable[[], Listener]) -> None:
    """Track a model that was built before the fix came on, if its reducer's parameters can still be told."""
    if ddp not in _trackers:
        with contextlib.suppress(RuntimeError):
            track(ddp, *_reducer.list_parameters(ddp), make_listener())


def _has_its_own_protocol(ddp: Any) -> bool:
    """These either deal with unused parameters already, or act on each gradient as it arrives."""
    compiled_autograd = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(
        ddp.find_unused_parameters
        or ddp.static_graph
        or ddp._join_config.enable
        or ddp._delay_all_reduce_params
        or ddp.mixed_precision is not None
        or (
            compiled_autograd
            and (compiled_autograd.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd)
        )
    )


@untraced
def pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracker = None if ddp._use_python_reducer else _trackers.get(ddp)
    if tracker is None or not torch.is_grad_enabled():
        return original(ddp, *args, **kwargs)
    tracker.close_step()
    if ddp._join_config.enable and _reducer.is_waiting(ddp):
        raise RuntimeError(
            f"the last step gave no gradient to some parameters ({tracker.names_without_gradient()}), and was not "
            "synchronised. Inside join() that cannot be repaired: build DDP with find_unused_parameters=True."
        )
    inputs = original(ddp, *args, **kwargs)
    tracker.forward_begins()
    return inputs


@untraced
def post_forward(original: Callable[..., Any], ddp: Any, output: Any) -> Any:
    tracker = None if ddp._use_python_reducer else _trackers.get(ddp)
    if tracker is None or not (torch.is_grad_enabled() and ddp.require_backward_grad_sync):
        return original(ddp, output)
    if _has_its_own_protocol(ddp):
        tracker.leave_to_stock()
        return original(ddp, output)
    armed = (other for other in _trackers.values() if other is not tracker and other.mode in ("live", "held"))
    if tracker.forward_ended([other for other in armed if other.group is tracker.group]):
        return original(ddp, output)
    with ddp.no_sync():  # Leaves the reducer unarmed.
        output = original(ddp, output)
    ddp.require_forward_param_sync = True
    return output


@untraced_itself
def run_backward(original: Callable[..., Any], roots: Sequence[Any], /, *args: Any, **kwargs: Any) -> Any:
    trackers = _begin(roots) if kwargs.get("accumulate_grad") else None
    if trackers is None:
        return original(roots, *args, **kwargs)
    try:
        result = original(roots, *args, **kwargs)
        _finish()
        return result
    finally:
        _end(trackers)


@untraced
def _begin(roots: Sequence[Any]) -> dict[Any, Tracker] | None:
    """Only the outermost backward ends a step: reentrant checkpointing runs others inside it."""
    if not _trackers or threading.get_ident() in _threads_in_backward or torch._C._current_graph_task_id() != -1:
        return None
    trackers = _in_a_step()
    for tracker in trackers.values():
        tracker.backward_begins(roots)
    _threads_in_backward.add(threading.get_ident())
    return trackers


@untraced
def _end(trackers: dict[Any, Tracker]) -> None:
    _threads_in_backward.discard(threading.get_ident())
    for tracker in trackers.values():
        tracker.backward_ended()


def _in_a_step() -> dict[Any, Tracker]:
    """The last forward's module first, as its gradients come first. The keys keep the modules alive."""
    thread = threading.get_ident()
    found = [(ddp, tracker) for ddp, tracker in _trackers.items() if tracker.mode and tracker.thread == thread]
    return dict(sorted(found, key=lambda item: -item[1].forward_number))


@untraced
def _finish() -> None:
    """Every rank launches its collectives in one order: the live module's buckets, then each held module's."""
    trackers = _in_a_step().values()
    busy_groups = [tracker.group for tracker in trackers if tracker.finish_live()]
    for tracker in trackers:
        if tracker.group not in busy_groups:
            tracker.learn()
    for tracker in trackers:
        tracker.finish_held()
