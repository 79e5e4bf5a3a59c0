"""Which calls to replay, with each one's weights gathered from the ranks that hold them, and what comes back."""

from __future__ import annotations

import collections
import contextlib
import pickle
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from safe_modules._check import records as r
from safe_modules._check.judges.comparison import moments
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
    rounds_products: bool

    summed: tuple[tuple[int, frozenset[str], float], ...] = ()
    """Under DeepSpeed, for each backward pass: its update's place, the gradients to add up for it, and their weight."""

    @property
    def has_two_passes(self) -> bool:
        return bool(self.low_precision or self.rounds_products)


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
    lacks_float32: bool = False
    """The model runs only in half precision, as with flash attention, so its rounding cannot be measured."""


@dataclass
class WholeStep:
    number: int
    optimizer: str
    parameters: dict[str, list[r.Stepped]]
    is_whole: bool
    engines_limit: float | None


@dataclass
class UpdateTask:
    """The first steps of one optimizer."""

    steps: dict[int, WholeStep] = field(default_factory=dict)
    """By their place among the job's updates."""


class Gap(NamedTuple):
    """Norms of one parameter's update."""

    size: float
    actual: float
    error: float
    rounding: float

    error_from_replay: float | None
    """With one process's gradient and clip, in place of what the library gave the optimizer."""


@dataclass
class UpdateOutcome:
    error: str = ""
    gaps: dict[tuple[int, str], Gap] = field(default_factory=dict)
    couples_parameters: bool = False
    draws: bool = False


class Planned(NamedTuple):
    task: Task
    call: r.Call
    recording: r.Recording
    backwards: tuple[int, ...]
    """Those that reached the call, in the order of the task's gradients."""


Plan = dict[tuple[int, int], Planned]
"""By rank, and the call's index."""


@dataclass
class Replay:
    calls: Plan
    second_calls: dict[tuple[int, int, str], Planned]
    """By rank, the steps before it, and the name of the model's first weight."""

    update_tasks: list[UpdateTask]
    outcomes: dict[Task, Outcome] = field(default_factory=dict)
    updates: list[tuple[UpdateTask, UpdateOutcome]] = field(default_factory=list)
    why_not: str = ""
    """Why some tasks have no outcome."""

    @property
    def tasks(self) -> list[Task]:
        return list(dict.fromkeys(each.task for each in (*self.calls.values(), *self.second_calls.values())))


def plan(run: Run) -> Replay:
    updates = _plan_updates(run)
    return Replay(_plan_calls(run, updates), _plan_second_calls(run), updates)


def _plan_updates(run: Run) -> list[UpdateTask]:
    """Replicas are left to their own check."""
    tasks: dict[tuple[int | None, int], UpdateTask] = collections.defaultdict(UpdateTask)
    stages = run.stages()
    for place, moment in enumerate(moments(run)):
        recordings = {rank: step.update.recording for rank, step in moment.items() if step.update.recording}
        for rank, each in recordings.items() if len(recordings) == len(moment) else ():
            step = WholeStep(moment[rank].number, each.optimizer, {}, each.is_whole, each.engines_limit)
            for name, own in each.parameters.items():
                step = tasks[moment[rank].update.optimizer, stages[rank]].steps.setdefault(place, step)
                team = (recordings[peer].parameters for peer in own.before.layout.team if peer in recordings)
                step.parameters.setdefault(name, [theirs[name] for theirs in team if name in theirs])
    return list(tasks.values())


def _plan_second_calls(run: Run) -> dict[tuple[int, int, str], Planned]:
    calls = [(trace.rank, each, each.call.recording) for trace in run.ranks for each in trace.second_calls]
    shards = {(rank, each.steps, name): x for rank, each, own in calls if own for name, x in own.weights.items()}
    found = {}
    for rank, each, recording in calls:
        assert recording is not None
        teams = {name: [(peer, each.steps, name) for peer in x.layout.team] for name, x in recording.weights.items()}
        weights = tuple((name, tuple(shards[x] for x in team if x in shards)) for name, team in teams.items())
        task = Task(recording.key, weights, (), each.low_precision, recording.casts, False, recording.rounds_products)
        found[rank, each.steps, min(teams)] = Planned(task, each.call, recording, ())
    return found


def _plan_calls(run: Run, updates: list[UpdateTask]) -> Plan:
    summed = {
        (trace.rank, backward): (place, frozenset(step.parameters), 1 / len(run.trainers))
        for task in updates
        for place, step in task.steps.items()
        for trace in (run.trainers if step.engines_limit is not None else ())
        for backward in trace.steps[place].backwards
    }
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
                sums = tuple(summed.get((trace.rank, each), (0, frozenset[str](), 0.0)) for each in backwards)
                settings = low, recording.casts, recording.has_count, recording.rounds_products
                task = Task(recording.key, weights, sent, *settings, sums)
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


def read_outcomes(folder: Path) -> list[Any]:
    """Those that were finished, if the process was killed."""
    found = []
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        (folder / "outcomes").open("rb") as file,
    ):
        while True:
            found.append(pickle.load(file))
    return found
