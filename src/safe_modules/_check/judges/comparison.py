"""Sets steps side by side, of several ranks or of two runs, and names the first thing that differs."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

from safe_modules._check.trace import Run, Step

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


WEIGHTS, STATE, RATE, BATCH, RANDOM, GRADIENT, ROUNDING = (
    "the weights",
    "the optimizer's state",
    "the learning rate",
    "the batch",
    "the random numbers",
    "the gradient",
    "the rounding",
)


class Difference(NamedTuple):
    what: str
    rank: int
    ours: Step
    theirs: Step


def first_difference(run: Run, start: int, other: Run, most: int | None = None) -> tuple[Difference | None, int]:
    found, compared = differences(run, start, other, most)
    return found[0] if found else None, compared


def differences(run: Run, start: int, other: Run, most: int | None = None) -> tuple[list[Difference], int]:
    """Of `other`'s updates from its first, and `run`'s from `start`. Also returns how many were compared.

    It has each thing that differs in the first update that does, unless it follows from the others.
    """
    theirs = {trace.rank: trace.steps for trace in other.trainers}
    pairs = [(trace.rank, trace.steps[start:], theirs.get(trace.rank, [])) for trace in run.trainers]
    length = min((min(len(ours), len(others)) for _, ours, others in pairs), default=0)
    for position in range(length := length if most is None else min(length, most)):
        steps = [(rank, ours[position], others[position]) for rank, ours, others in pairs]
        # An idle generator, or an unused entry of the state or the batch, may differ and change nothing.
        has_effect = any(ours.update.after != others.update.after for _, ours, others in steps)
        has_other_gradient = any(ours.update.gradient != others.update.gradient for _, ours, others in steps)
        found: list[Difference] = []
        for what, differs in _ASPECTS.items():
            matters = has_effect or what in (WEIGHTS, RATE) or (what == BATCH and has_other_gradient)
            if matters and not (found and what in (GRADIENT, ROUNDING)):
                found += [Difference(what, *each) for each in steps if differs(*each[1:])][:1]
        if found:
            return found, position + 1
    return [], length


def _weights_differ(ours: Step, theirs: Step) -> bool:
    """Names are given as models are first called, so they match only if the same ones have been."""
    own, others = ours.update.weights, theirs.update.weights
    names = own.keys() & others.keys() if ours.layouts.keys() == theirs.layouts.keys() else ()
    return ours.update.before != theirs.update.before or any(own[name] != others[name] for name in names)


def rates_differ(ours: Step, theirs: Step) -> bool:
    """A schedule's closed form and its recurrence round differently."""
    pairs = zip(ours.update.rates, theirs.update.rates, strict=False)
    return not all(math.isclose(*pair, rel_tol=1e-6, abs_tol=1e-15) for pair in pairs)


def _of_calls(field: str) -> Callable[[Step, Step], bool]:
    """From the last one back: a script may try its model, or a scaler skip a step, as it starts."""

    def differs(ours: Step, theirs: Step) -> bool:
        pairs = zip(reversed(ours.calls), reversed(theirs.calls), strict=False)
        return any(getattr(one, field) != getattr(other, field) for one, other in pairs)

    return differs


def _gradients_differ(ours: Step, theirs: Step) -> bool:
    own, others = ours.update.gradient_marks, theirs.update.gradient_marks
    rounding = 0.05 if "half precision" in ours.facts or ours.update.is_low_precision else 1e-3
    return len(own) != len(others) or math.dist(own, others) > rounding * math.hypot(*own)


_ASPECTS: dict[str, Callable[[Step, Step], bool]] = {
    WEIGHTS: _weights_differ,
    STATE: lambda ours, theirs: ours.update.state != theirs.update.state,
    RATE: rates_differ,
    BATCH: _of_calls("inputs"),
    RANDOM: _of_calls("random_state"),
    GRADIENT: _gradients_differ,
    ROUNDING: lambda ours, theirs: ours.update.after != theirs.update.after,
}
