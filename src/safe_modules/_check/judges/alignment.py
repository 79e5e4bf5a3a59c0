"""Sets the ranks' steps side by side."""

from __future__ import annotations

from safe_modules._check.supervisor import Run
from safe_modules._check.trace import Step

Moment = dict[int, Step]
"""One step, by rank."""


def moments(run: Run) -> list[Moment]:
    """As far as the ranks are in step. After DDP's `join`, one has taken fewer than another."""
    found = []
    for steps in zip(*(trace.steps for trace in run.trainers), strict=False):
        if len({(step.update.optimizer, step.number) for step in steps}) > 1 or any("join" in s.facts for s in steps):
            break
        found.append({trace.rank: step for trace, step in zip(run.trainers, steps, strict=True)})
    return found


def number(moment: Moment) -> int:
    return next(iter(moment.values())).number
