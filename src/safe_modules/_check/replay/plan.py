"""Which calls to replay, with each one's weights gathered from the ranks that hold them, and what comes back."""

from __future__ import annotations

import collections
import contextlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from safe_modules._check import records as r
from safe_modules._check.trace import Run, Trace


@dataclass(frozen=True)
class Task:
    key: str
    weights: tuple[tuple[str, tuple[r.Stored, ...]], ...]
    output_gradients: tuple[tuple[tuple[int, str], ...], ...]
    """For each backward pass that reached the call."""

    low_precision: str
    casts: bool
    has_count: bool


@dataclass
class Pass:
    """A call at one precision."""

    outputs: dict[int, tuple[tuple[int, ...], r.Sketch]]
    gradients: list[dict[str, r.Sketch]]
    random_state: r.Digest | None


@dataclass
class Outcome:
    error: str = ""
    passes: list[Pass] = field(default_factory=list)
    """In full precision, and then as the job computes, if that is lower."""

    share_of_the_mean: float | None = None
    """The loss over what it is without `num_items_in_batch`."""

    asks_for_ranks: bool = False


class Planned(NamedTuple):
    task: Task
    call: r.Call
    recording: r.Recording
    backwards: tuple[int, ...]
    """Those that reached the call, in the order of the task's gradients."""


Plan = dict[tuple[int, int], Planned]
"""By rank, and the call's index."""


def plan(run: Run) -> Plan:
    # Ranks that share a parameter call it equally often, even if one calls other models too.
    history: dict[tuple[int, str], list[r.Stored]] = collections.defaultdict(list)
    for trace in run.ranks:
        for call in trace.calls:
            for name, stored in call.recording.weights.items() if call.recording else ():
                history[trace.rank, name].append(stored)
    found = {}
    for trace in run.trainers:
        turns: collections.Counter[str] = collections.Counter()
        reached = _reached(trace)
        for index, call in enumerate(trace.calls):
            if (recording := call.recording) is None:
                continue
            weights = tuple(
                (name, tuple(each for rank in stored.layout.team for each in history[rank, name][turns[name] :][:1]))
                for name, stored in recording.weights.items()
            )
            turns.update(recording.weights.keys())
            if backwards := tuple(reached.get(index, ())):
                sent = tuple(tuple(sorted(trace.backwards[each].output_gradients[index].items())) for each in backwards)
                low = max(trace.backwards[each].low_precision for each in backwards)
                task = Task(recording.key, weights, sent, low, recording.casts, recording.has_count)
                found[trace.rank, index] = Planned(task, call, recording, backwards)
    return found


def _reached(trace: Trace) -> dict[int, list[int]]:
    """Without the backward passes that no step used, such as those that a loss scaler skipped."""
    steps = [step for step in trace.steps if step.update.gradients is not None]
    used = {
        index
        for step in steps
        for index in range(min(step.update.usage.since.values(), default=step.backwards.start), step.backwards.stop)
    }
    found: dict[int, list[int]] = {}
    for index in sorted(used):
        for call in trace.backwards[index].output_gradients:
            found.setdefault(call, []).append(index)
    return found


def read_outcomes(folder: Path) -> list[Outcome]:
    """Those that were finished, if the process was killed."""
    found = []
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        (folder / "outcomes").open("rb") as file,
    ):
        while True:
            found.append(pickle.load(file))
    return found
