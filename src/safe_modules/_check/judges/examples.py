"""Do two ranks train on the same examples, though not in the same batches?"""

from __future__ import annotations

import collections

from safe_modules._check.judges import Finding, count, note, wrong
from safe_modules._check.trace import Trace

_FEWEST_SHARED = 8
_OWN_REPEATS = 0.1
"""Past this share a second epoch has begun, in which ranks rightly get each other's examples."""


def judge(one: Trace, other: Trace, is_one_model: bool) -> Finding | None:
    ours, theirs = _first_pass(one), _first_pass(other)
    shared, fewer = ours.keys() & theirs.keys(), min(len(ours), len(theirs))
    if len(shared) < max(_FEWEST_SHARED, 0.4 * fewer):
        return None
    evidence = f"ranks {one.rank} and {other.rank} trained on {len(shared)} of the same {fewer} examples"
    lags = collections.Counter(theirs[each] - ours[each] for each in shared)
    lag = lags.most_common(1)[0][0]
    # A stream that is a few examples ahead falls into two batches.
    is_one_stream = lags[lag] + max(lags[lag - 1], lags[lag + 1]) >= 0.9 * len(shared)
    if is_one_stream and lag and is_one_model and 2 * len(shared) >= fewer:
        return wrong(
            f"{evidence}, in the same order and {count(abs(lag), 'batch')} apart",
            "They read one stream, as when each draws its batches from the same seed.",
            "Seed each rank's draws by its number, or give each its own share with a DistributedSampler.",
        )
    if len(shared) < 2 * _FEWEST_SHARED:  # A tiny dataset's second epoch may begin with so many by chance.
        return None
    cause = "Their shares overlap. That is right for draws with replacement, or examples that all ranks need."
    return note(f"{evidence} before either began to repeat itself", cause, "Otherwise use a DistributedSampler.")


def _first_pass(trace: Trace) -> dict[int, int]:
    """For each example, the number of the first batch that had it."""
    calls = [call for step in trace.steps for call in step.calls if call.examples and not call.has_input_gradient]
    seen: dict[int, int] = {}
    repeats = 0
    for position, call in enumerate(each for each in calls if each.model == calls[0].model):
        repeats += len(seen.keys() & call.examples)
        if repeats > _OWN_REPEATS * len(seen):
            break
        seen = dict.fromkeys(call.examples, position) | seen
    return seen
