"""Do two ranks train on the same examples, though not in the same batches?"""

from __future__ import annotations

import collections

from safe_modules._check.judges import Finding, count, note, wrong
from safe_modules._check.trace import Trace

_FEWEST_SHARED = 8
_OWN_REPEATS = 0.1
"""Past this share a second epoch has begun, in which ranks rightly get each other's examples."""


def judge(first: Trace, others: list[Trace], is_one_model: bool) -> Finding | None:
    """Ranks that begin at even distances in one cycle have other lags, or none, from the first."""
    ours = _first_pass(first)
    if not (found := [(each.rank, *_overlap(ours, _first_pass(each))) for each in others]):
        return None
    rank, shared, fewer, lag = max(found, key=lambda each: each[1])
    evidence = f"ranks {first.rank} and {rank} trained on {shared} of the same {fewer} examples"
    if lag and all(each[3] == lag for each in found) and is_one_model:
        return wrong(
            f"{evidence}, in the same order and {count(abs(lag), 'batch')} apart",
            "They read one stream, as when each draws its batches from the same seed.",
            "Seed each rank's draws by its number, or give each its own share with a DistributedSampler.",
        )
    if shared < max(2 * _FEWEST_SHARED, 0.4 * fewer):  # A tiny dataset's second epoch may begin with some by chance.
        return None
    cause = "Their shares overlap. That is right for draws with replacement, or examples that all ranks need."
    return note(f"{evidence} before either began to repeat itself", cause, "Otherwise use a DistributedSampler.")


def _overlap(ours: dict[int, int], theirs: dict[int, int]) -> tuple[int, int, int]:
    """How many examples both have, how many the smaller has, and the lag in batches if they are one stream."""
    lags = collections.Counter(theirs[each] - ours[each] for each in ours.keys() & theirs.keys())
    shared, fewer, lag = lags.total(), min(len(ours), len(theirs)), max(lags, key=lags.__getitem__, default=0)
    # A stream that is a few examples ahead falls into two batches.
    is_one_stream = (
        lags[lag] + max(lags[lag - 1], lags[lag + 1]) >= 0.9 * shared >= 0.9 * max(_FEWEST_SHARED, fewer / 2)
    )
    return shared, fewer, lag * is_one_stream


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
