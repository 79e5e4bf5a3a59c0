"""What runs around DDP's forward and around every backward. Each wrapper takes torch's own function first."""

from __future__ import annotations

import contextlib
import sys
import threading
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Variable

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.functions import untraced, untraced_itself
from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.ddp._deferred import BucketView, finding_bucket_views
from safe_modules.ddp._globally_unused import FIX_ID
from safe_modules.ddp._overlap import Overlap
from safe_modules.ddp._reducer import Reducer, list_parameters
from safe_modules.ddp._report import Report
from safe_modules.ddp._tracker import State, Tracker

_trackers: Slot[Tracker] = Slot("tracker")
_was_offered: Slot[bool] = Slot("was_offered")
_threads_in_backward: set[int] = set()
_threads_by_finished_task: dict[int, int] = {}
"""The backward passes that have ended their steps, and are now running other callbacks."""


def track(
    ddp: Any,
    parameters: Sequence[Tensor],
    sparse: Sequence[bool],
    reporter: Reporter,
    views: dict[int, BucketView] | None = None,
) -> None:
    """Unless a rank lacks the fix, or the group has no store, as on MPI. DDP's own error then stands."""
    if (tracker := _trackers.pop(ddp)) is not None:
        tracker.leave_step_to_ddp()
    _was_offered.set(ddp, True)
    ranks = Ranks.of(ddp.process_group)
    if parameters and (not ranks.has_peers or (ranks.store is not None and not ranks.is_known_to_lack(FIX_ID))):
        _trackers.set(ddp, Tracker(Reducer(ddp, parameters, sparse, views or {}), Report(ddp.module, reporter)))


def build_reducer(
    build: Callable[[], None], ddp: Any, parameters: Sequence[Tensor], sparse: Sequence[bool], reporter: Reporter
) -> None:
    views: dict[int, BucketView] = {}
    with finding_bucket_views(parameters, views) if ddp.gradient_as_bucket_view else contextlib.nullcontext():
        build()
    track(ddp, parameters, sparse, reporter, views)


@untraced
def adopt(ddp: Any, reporter: Reporter) -> None:
    """Track a model that was built before the fix came on, if its reducer's parameters can still be told."""
    if not _was_offered.get(ddp) and hasattr(ddp, "reducer"):  # It has none if all its all-reduces are delayed.
        with contextlib.suppress(RuntimeError):
            track(ddp, *list_parameters(ddp), reporter)


def is_tracked(ddp: Any) -> bool:
    return _trackers.get(ddp) is not None


def _has_its_own_protocol(ddp: Any) -> bool:
    """These deal with unused parameters already, act on each gradient as it arrives, or end the reduction by hand."""
    return bool(
        ddp.find_unused_parameters
        or ddp.static_graph
        or ddp._join_config.enable
        or ddp._delay_all_reduce_params
        or ddp.mixed_precision is not None
        or getattr(ddp, "require_manual_backward_finalization", False)  # From torch 2.15.
        or _autograd_is_compiled()
    )


def _autograd_is_compiled() -> bool:
    module = sys.modules.get("torch._dynamo.compiled_autograd")
    return bool(module and (module.compiled_autograd_enabled or torch._dynamo.config.compiled_autograd))


@untraced
def pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    tracker = None if ddp._use_python_reducer else _trackers.get(ddp)
    if tracker is None or not torch.is_grad_enabled():
        return original(ddp, *args, **kwargs)
    tracker.close_step()
    tracker.abandon_interrupted_step()
    if ddp._join_config.enable and tracker.reducer.is_waiting():
        names = tracker.report.names([each for each in tracker.reducer.parameters if each.grad is None])
        raise RuntimeError(
            f"the last step gave no gradient to some parameters ({names}), and was not synchronised. "
            "Inside join() that cannot be repaired: build DDP with find_unused_parameters=True."
        )
    with contextlib.nullcontext() if _has_its_own_protocol(ddp) else tracker.reducer.laying_out_buckets():
        inputs = original(ddp, *args, **kwargs)
    tracker.forward_begins()
    return inputs


@untraced
def post_forward(original: Callable[..., Any], ddp: Any, /, output: Any, *args: Any, **kwargs: Any) -> Any:
    tracker = None if ddp._use_python_reducer else _trackers.get(ddp)
    if tracker is not None:
        tracker.is_in_forward = False
    if tracker is None or not (torch.is_grad_enabled() and ddp.require_backward_grad_sync):
        return original(ddp, output, *args, **kwargs)
    if _may_arm_now(ddp, tracker):
        with tracker.reducer.being_armed():
            return original(ddp, output, *args, **kwargs)
    with ddp.no_sync():  # Leaves the reducer unarmed.
        output = original(ddp, output, *args, **kwargs)
    ddp.require_forward_param_sync = True
    return output


@untraced
def prepare_for_backward(original: Callable[..., Any], reducer: Any, /, *args: Any, **kwargs: Any) -> None:
    """Lightning's manual optimization arms the reducer itself, for each backward inside one forward.

    A script that arms it outside any forward, as mmcv does, is left unpatched.
    """
    for ddp, tracker in _trackers.items():
        if tracker.is_in_forward and not tracker.reducer.is_being_armed and getattr(ddp, "reducer", None) is reducer:
            tracker.close_step()
            if not _may_arm_now(ddp, tracker):
                return
    original(reducer, *args, **kwargs)


def _may_arm_now(ddp: Any, tracker: Tracker) -> bool:
    if tracker.is_left_unpatched or _has_its_own_protocol(ddp):
        tracker.leave_step_to_ddp()
        return True
    others = [other for _, other in _trackers.items() if other is not tracker and other.awaits_backward]
    tracker.forward_ended(others, _thread_of_the_step())
    return tracker.state is State.OVERLAPPED


@untraced_itself
def send_or_receive(original: Callable[..., Any], group: Any, /, *args: Any, **kwargs: Any) -> Any:
    _count_message(group)
    return original(group, *args, **kwargs)


@untraced
def _count_message(group: Any) -> None:
    for _, tracker in _trackers.items():
        tracker.overlap.count_message(group)


def _thread_of_the_step() -> int:
    """On any device but the CPU, autograd recomputes a checkpointed forward on a thread of its own."""
    thread, waiting = threading.get_ident(), list(_threads_in_backward)
    return waiting[0] if len(waiting) == 1 and torch._C._current_graph_task_id() != -1 else thread


@untraced_itself
def run_backward(original: Callable[..., Any], /, t_outputs: Sequence[Any], *args: Any, **kwargs: Any) -> Any:
    # After the roots come their gradients, and `retain_graph`.
    backward = _begin(t_outputs, len(args) > 1 and args[1]) if kwargs.get("accumulate_grad") else None
    if backward is None:
        return original(t_outputs, *args, **kwargs)
    try:
        result = original(t_outputs, *args, **kwargs)
        backward.returned()
        return result
    finally:
        backward.close()


@untraced
def _begin(roots: Sequence[Any], keeps_graph: bool) -> _Backward | None:
    """Only the outermost backward ends a step: reentrant checkpointing runs others inside it."""
    task = torch._C._current_graph_task_id()
    thread = threading.get_ident() if task == -1 else _threads_by_finished_task.get(task)
    if thread is None or thread in _threads_in_backward or not _trackers.items():
        return None
    return _Backward(roots, thread, keeps_graph)


class _Backward:
    """One outermost backward pass, which ends the steps of the modules that its thread has run.

    Libraries clip, unscale or step in callbacks that follow the reducer's own. So the steps end in the first callback,
    and only failing that when the engine returns.
    """

    def __init__(self, roots: Sequence[Any], thread: int, keeps_graph: bool) -> None:
        self._thread, self._keeps_graph = thread, keeps_graph
        self._begun = self._in_a_step()
        self._ended = [each for _, each in _trackers.items() if each.state is State.IDLE and each.step.thread == thread]
        self._is_queued = self._is_finished = False
        self._task: int | None = None
        self._collectives_when_finished: dict[Overlap, int] = {}
        for tracker in self._begun.values():
            tracker.backward_begins(roots)
        for tracker in self._ended:
            tracker.late.backward_begins(roots)
        nodes = (root.grad_fn if isinstance(root, Tensor) else root.node for root in roots)
        is_hooked = self._begun and not _autograd_is_compiled()
        self._hooks = [node.register_prehook(self._queue) for node in nodes if node is not None] if is_hooked else []
        _threads_in_backward.add(thread)

    def _in_a_step(self) -> dict[Any, Tracker]:
        """In the order in which they reduce. The keys keep the modules alive."""
        trackers = sorted(_trackers.items(), key=lambda item: item[1].number)
        return {
            ddp: each for ddp, each in trackers if each.state is not State.IDLE and each.step.thread == self._thread
        }

    @untraced
    def _queue(self, _: Any) -> None:
        if not self._is_queued:
            self._is_queued = True
            Variable._execution_engine.queue_callback(self._when_gradients_end)

    @untraced
    def _when_gradients_end(self) -> None:
        if any(tracker.must_see_the_reducer_finish() for tracker in self._in_a_step().values()):
            Variable._execution_engine.queue_callback(self._finish_in_callback)
        else:
            self._finish_in_callback()

    @untraced
    def _finish_in_callback(self) -> None:
        self._finish()
        self._task = torch._C._current_graph_task_id()
        _threads_by_finished_task[self._task] = self._thread  # A later callback may run a backward of its own.
        self._leave()

    def _finish(self) -> None:
        """Every rank launches its collectives in one order: the overlapped module's, then each deferred one's."""
        self._is_finished = True
        trackers = self._in_a_step().values()
        overlapped = [tracker for tracker in trackers if tracker.finish_overlapped()]
        learners = [] if overlapped else [tracker for tracker in trackers if tracker.learn_whether_to_overlap()]
        reduced = overlapped + [tracker for tracker in trackers if tracker.finish_deferred()]
        for later in sorted(reduced, key=lambda tracker: tracker.number)[1:]:
            later.overlap.follows_another_module = True
        for tracker in reduced:
            tracker.expect_late_gradients(self._keeps_graph)
        self._collectives_when_finished = {each.overlap: each.overlap.collectives_so_far() for each in learners}

    @untraced
    def returned(self) -> None:
        if not self._is_finished:
            self._finish()
        for overlap, collectives in self._collectives_when_finished.items():
            overlap.learn(overlap.collectives_so_far() == collectives)  # Later callbacks count too.

    def _leave(self) -> None:
        _threads_in_backward.discard(self._thread)
        for tracker in self._begun.values():
            tracker.backward_ended()

    @untraced
    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for tracker in self._ended:
            tracker.late.backward_ended()
        for tracker in () if self._is_finished else self._begun.values():
            tracker.backward_failed()
        if self._task is None:
            self._leave()
        else:
            del _threads_by_finished_task[self._task]
        # A device's thread may hold the finished pass, and with it our callback, for a while longer.
        self._begun.clear()
        self._ended.clear()
        self._collectives_when_finished.clear()
