"""Does a sharded model that is not trained, such as a moving average, compute with the weights that it has?"""

from __future__ import annotations

import math

from safe_modules._check.judges import Finding, wrong
from safe_modules._check.replay.plan import Outcome, Planned, Replay

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 0.02
_CONTRAST = 30


def judge(replay: Replay) -> tuple[Finding | None, int]:
    """Also returns how many calls were those of one process. Only beside such a call is a later one called wrong."""
    firsts: dict[tuple[int, str], tuple[Planned, float]] = {}
    matches = set()
    for (rank, step, name), planned in replay.second_calls.items():
        if (error := _error(planned, replay.outcomes.get(planned.task))) is None:
            continue
        first, first_error = firsts.setdefault((rank, name), (planned, error))
        tolerance = _LOW_PRECISION_TOLERANCE if planned.task.has_two_passes else _TOLERANCE
        may_be_stale = planned.recording.begins_gathered and first.task.weights != planned.task.weights
        if error <= tolerance:
            matches.add((step, name))
        elif may_be_stale and first_error <= tolerance and error > _CONTRAST * first_error:
            return wrong(
                f"after step {step}, the output of the untrained {planned.call.model} is about {100 * error:.2g}% off "
                "that of its weights in one process, though its first call matched",
                "It computes with an old copy of some weights, which an earlier call left gathered.",
                "Reshard it before its weights are updated.",
            ), 0
    return None, len(matches)


def _error(planned: Planned, outcome: Outcome | None) -> float | None:
    """Relative, and beyond the replay's own rounding. `None` if the two cannot be compared."""
    if outcome is None or outcome.error or outcome.asks_for_ranks or outcome.lacks_float32:
        return None
    errors = []
    for position, (shape, actual) in planned.recording.outputs.items():
        replayed = [each.outputs.get(position, (None, ())) for each in outcome.passes]
        if any(each != shape for each, _ in replayed) or planned.call.random_state != outcome.passes[-1].random_state:
            return None
        precise, as_computed = replayed[0][1], replayed[-1][1]
        gap = min(math.dist(actual, precise), math.dist(actual, as_computed))
        if 0 < (size := math.hypot(*precise)) < math.inf and math.isfinite(gap):
            errors.append(gap / size if gap > 8 * math.dist(precise, as_computed) else 0.0)
    return max(errors, default=None)
