"""The watchers' background thread. There is one for each default process group, from its creation to its end."""

from __future__ import annotations

import atexit
import contextlib
import multiprocessing.util
import os
import sys
import threading
import traceback
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist

from safe_modules._probes.deadlock import PEER_HAS_GONE
from safe_modules._probes.waits import WaitProbe
from safe_modules._runtime import events, job
from safe_modules._runtime.board import job_token, open_board
from safe_modules._runtime.state import Slot
from safe_modules._runtime.store import has_peers, timeout_of
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _finite, _order, _progress, _samples, _stalls
from safe_modules.fixes.watch._roll_call import RollCall

_FIRST_PAUSE_SECONDS = 0.2
"""A program that only makes a group and ends it again never connects."""

_PATIENCE_SECONDS = 2


class Watchers(NamedTuple):
    all: Fix
    stalls: Fix
    finite: Fix


class _Thread(threading.Thread):
    def join(self, timeout: float | None = None) -> None:
        """At once. A script may join all threads that it finds, and this one lasts as long as the group."""


class _Watch:
    def __init__(self, watchers: Watchers, group: Any, name: str, is_new: bool) -> None:
        self._watchers, self.group, self._name = watchers, weakref.ref(group), name
        self._token = None
        # In a moment the job may hold its connection in the very wait that is to be named, as that of `new_group`.
        with contextlib.suppress(RuntimeError):
            self._token = job_token(group, name) if is_new else None
        self._stopping, self._probe = threading.Event(), WaitProbe()
        self._departure: dict[str, Any] | None = None
        self._has_lost_a_peer = False
        self.thread = _Thread(target=watchers.all.attempt, args=(self._run,), name="safe-modules", daemon=True)

    def stop(self, departure: dict[str, Any] | None = None, has_lost_a_peer: bool = False) -> None:
        """A thread that is inside torch when Python shuts down aborts the process."""
        self._departure, self._has_lost_a_peer = departure, has_lost_a_peer
        self._stopping.set()
        if self.thread is not threading.current_thread():  # A handler of our warning may destroy the group.
            threading.Thread.join(self.thread, _PATIENCE_SECONDS)

    def _sleeps_on(self, seconds: float) -> bool:
        return not self._stopping.wait(seconds) and self._watchers.all.stand_down is not None

    def _run(self) -> None:
        try:
            with contextlib.suppress(RuntimeError):  # The store has gone.
                if self._sleeps_on(_FIRST_PAUSE_SECONDS) and (calls := self._join()) is not None:
                    with contextlib.closing(calls.board):
                        self._with_peers(calls)
        finally:
            _finite.has_a_thread = False
        self._alone()

    def _with_peers(self, calls: RollCall) -> None:
        stalls = _stalls.Stalls(self._watchers.stalls, self._probe, calls)
        comparison = _samples.Comparison(calls)
        calls.answerers["onset"] = _answer_for_finite
        while self._sleeps_on(calls.tick):
            calls.tick = self._tick_seconds()
            self._watchers.stalls.attempt(stalls.look)
            calls.listen()
            _order.tick()
            comparison.tick()
            self._say_bad_weights(calls)
            stalls.tick()
        if self._departure is not None and self._watchers.stalls.stand_down is not None:
            if self._has_lost_a_peer:
                stalls.explain_a_lost_peer(self._departure)
            stalls.leave(self._departure)

    def _tick_seconds(self) -> float:
        groups = dist.distributed_c10d._world.pg_names.copy()
        return _stalls.tick_for(min([self._probe.timeout, *(timeout_of(group).total_seconds() for group in groups)]))

    def _join(self) -> RollCall | None:
        if (group := self.group()) is None or (board := open_board(group, self._name, self._token)) is None:
            return None
        calls = RollCall(board, group.size(), self._stopping.wait)
        calls.tick = _FIRST_PAUSE_SECONDS
        return calls

    def _say_bad_weights(self, calls: RollCall) -> None:
        if _finite.unsaid:
            weights = _finite.unsaid[0]
            if (answers := calls.ask("onset")) is None:
                return
            onsets = {rank: each and _finite.Onset(*each) for rank, each in answers.items()}
            if _is_first_to_tell(calls, onsets):
                calls.say(self._watchers.finite, _finite.explain(weights, onsets, calls.size))

    def _alone(self) -> None:
        """What one rank can do with no store."""
        self._watchers.finite.attempt(_finite.say_alone, self._watchers.finite)
        stalls = _stalls.LoneStalls(self._watchers.stalls, self._probe)
        while self._sleeps_on(self._tick_seconds()):
            self._watchers.stalls.attempt(stalls.look)
            self._watchers.stalls.attempt(stalls.tick)


def _answer_for_finite(_: object) -> _finite.Onset | None:
    _finite.unsaid.clear()  # The rank that asks will say it.
    return _finite.onset()


def _is_first_to_tell(calls: RollCall, onsets: dict[int, _finite.Onset | None]) -> bool:
    """Ranks may find their weights bad at different steps, for one and the same cause, so its onset stands for it.

    The later onsets are claimed too, since the rank with the earliest may not answer the next call in time.
    """
    backwards = sorted({each.backward_of_the_job for each in onsets.values() if each}) or [0]
    is_first, *_ = (calls.board.claim(f"said/finite/{backward}") for backward in backwards)
    return is_first


_current: _Watch | None = None
_names: Slot[str] = Slot("watched groups")
_groups_so_far = 0
_exit_is_heard_in = 0
_is_exiting = False


def follow(watchers: Watchers, is_new: bool) -> None:
    """Start or stop the thread, as the default group has come or gone."""
    global _current, _groups_so_far, _exit_is_heard_in
    group = dist.group.WORLD if job.has_own_group() else None
    if _current is not None and _current.group() is group and _current.thread.is_alive():
        return
    _stop()
    if _is_exiting or not has_peers(group):
        return
    if _names.get(group) is None:  # A rank that is slow to end its last group must not be taken for one of this group.
        _groups_so_far += 1
        _names.set(group, f"watch {_groups_so_far}")
        _samples.offered.clear()
        _order.forget()
    if _exit_is_heard_in != os.getpid():
        _exit_is_heard_in = os.getpid()
        atexit.register(_on_exit)
        multiprocessing.util.Finalize(None, _on_exit, exitpriority=0)  # Its forks skip `atexit`.
    _progress.thread = threading.current_thread()
    (watch := _Watch(watchers, group, _names.get(group) or "watch", is_new)).thread.start()
    _current, _finite.has_a_thread = watch, True


def leave(how: str) -> None:
    """This rank will make no more collectives."""
    if _current is not None:
        error = sys.exc_info()[1] or (getattr(sys, "last_value", None) if _is_exiting else None)
        error = None if isinstance(error, SystemExit) and not error.code else error
        line = events.users_line()
        if error is not None:
            how = f"has failed with {type(error).__name__}"
            places = [each for each in traceback.extract_tb(error.__traceback__) if events.is_users(each.filename)]
            line = f"{os.path.basename(places[-1].filename)}:{places[-1].lineno}" if places else line
        has_lost_a_peer = isinstance(error, RuntimeError) and PEER_HAS_GONE.search(str(error)) is not None
        _stop(lambda watch: watch.stop(_stalls.departure(how, line, error is not None), has_lost_a_peer))


def _stop(stop: Callable[[_Watch], None] = _Watch.stop) -> None:
    global _current
    if (watch := _current) is not None:
        _current = None
        try:
            stop(watch)
        finally:
            _finite.has_a_thread = False


def _on_exit() -> None:
    global _is_exiting
    _is_exiting = True
    leave("has exited")


def _forget_in_a_fork() -> None:
    global _current
    _current, _finite.has_a_thread = None, False
    _finite.unsaid.clear()


os.register_at_fork(after_in_child=_forget_in_a_fork)
