"""How far this rank has got. The training thread writes it, and the background thread reads it."""

from __future__ import annotations

import collections
import threading
from typing import Any

import torch

from safe_modules._probes.fingerprints import may_look
from safe_modules._runtime.state import Slot

_LONGEST_INTERVAL = 512
_PASSES_WITHOUT_A_STEP = 16

backwards = 0
"""The backward passes that have begun."""

thread = threading.main_thread()
"""The one that trains."""

is_in_an_engine = False


class Schedule:
    """1, 2, 4, 8 and so on, and then at a fixed interval. Ranks that count alike agree on it with no talk."""

    def __init__(self, longest: int = _LONGEST_INTERVAL) -> None:
        self._due, self._longest = 1, longest

    def has_come(self, count: int) -> bool:
        return count >= self._due

    def is_due(self, count: int) -> bool:
        """Only once for each sample."""
        if not self.has_come(count):
            return False
        self._due = min(1 << count.bit_length(), (count // self._longest + 1) * self._longest)
        return True


class Steps:
    """Those of one optimizer, or one DeepSpeed engine. Only a step that follows a backward pass counts."""

    def __init__(self) -> None:
        self.count, self.is_open = 0, False
        self.first_backward = self.last_backward = backwards
        self._ends: collections.deque[int] = collections.deque(maxlen=2 * _LONGEST_INTERVAL)
        self._most_passes = 0
        self.is_watched = False

    @property
    def has_gradients(self) -> bool:
        return backwards > self.last_backward

    def count_one(self) -> bool:
        global latest
        if counts := self.has_gradients:
            self._most_passes = max(self._most_passes, backwards - self.last_backward)
            self.count, self.last_backward, latest = self.count + 1, backwards, self
            self._ends.append(backwards)
        return counts

    def step_of(self, backward: int) -> int:
        """Both are counted from 1. Where no step can be seen, each backward pass is taken for one."""
        return self.count + 1 - sum(end >= backward for end in self._ends.copy()) if self.count else backward

    def have_stopped(self) -> bool:
        """The script steps by hand or in compiled code, or skips every step."""
        return backwards - self.last_backward >= max(_PASSES_WITHOUT_A_STEP, 4 * self._most_passes)


latest = Steps()
"""Of the optimizer that stepped last."""

_steps: Slot[Steps] = Slot("steps")
_watched = 0


def steps_of(stepper: Any) -> Steps:
    return _steps.ensure(stepper, Steps)


def is_the_scripts_own_call() -> bool:
    """Not one inside a backward, as reentrant checkpointing makes, nor the compiler's."""
    return torch._C._current_graph_task_id() == -1 and may_look()


def begin_backward() -> bool:
    """Whether it counts."""
    global backwards, thread
    if not is_the_scripts_own_call():
        return False
    backwards, thread = backwards + 1, threading.current_thread()
    return True


def begin_step(stepper: Any) -> Steps | None:
    """Returns its steps if its weights may be read now."""
    global _watched
    if is_in_an_engine or not is_the_scripts_own_call():
        return None
    if (steps := _steps.get(stepper)) is None:  # An engine, or an optimizer that was copied or unpickled.
        steps = steps_of(stepper)
        steps.first_backward = steps.last_backward = latest.last_backward
    steps.is_open = True
    # A script may build an optimizer for each batch, and first samples are the densest.
    if not steps.is_watched and (steps.count >= 16 or (not steps.count and _watched < 16 + backwards // 64)):
        steps.is_watched, _watched = True, _watched + 1
    return steps if steps.is_watched else None


def end_step(stepper: Any) -> Steps | None:
    """A subclass's step that calls its base's ends twice."""
    if is_in_an_engine or (steps := _steps.get(stepper)) is None or not steps.is_open:
        return None
    steps.is_open = False
    return steps


def current_step() -> int:
    """The one that is under way, or comes next."""
    return latest.count + 1 if latest.count or not latest.have_stopped() else backwards + 1


def training_thread() -> threading.Thread:
    return thread if thread.is_alive() else threading.main_thread()
