"""Finds where Trainer stood in a dataset that has no length.

Trainer records its epoch as `passes + batches / (max_steps * accumulation)`, so any checkpoint holds the position.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any


def position(state: Any, accumulation: int) -> tuple[int, int]:
    """The number of finished passes, and of optimizer steps in the one after them."""
    passes = max(math.ceil(state.epoch) - 1, 0)  # A whole number is one pass that took all of `max_steps`.
    batches = round((state.epoch - passes) * state.max_steps * accumulation)
    return passes, math.ceil(batches / accumulation)


class StepsPerPass(int):
    """Trainer's stand-in for the unknown number of steps in a pass, which knows what dividing by it should give.

    On a resume, and only then, Trainer takes `global_step // steps` passes and `global_step % steps` steps to be
    done. Some releases do so in the middle of their training loop, where nothing else can be wrapped.
    """

    divide: Callable[[int], tuple[int, int]]

    def __rfloordiv__(self, global_step: int) -> int:
        return self.divide(global_step)[0]

    def __rmod__(self, global_step: int) -> int:
        return self.divide(global_step)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)
