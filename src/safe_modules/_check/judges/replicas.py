"""Do copies of a parameter stay equal?"""

from __future__ import annotations

import itertools

from safe_modules._check.judges import Finding, count, gravest, not_checked, note, some, verified, wrong
from safe_modules._check.judges.comparison import Moment, moments, number
from safe_modules._check.trace import Run, Trace
from safe_modules._probes.parting import cause_in_the_setup

_LOCAL_SGD = "The script averages them now and then, as in local SGD.", "None, if that is meant."

Pair = tuple[str, int, int]
"""A parameter, and two ranks that hold the same part of it."""


def judge(run: Run) -> Finding:
    if trouble := run.trouble("steps"):
        return not_checked(trouble)
    if len(run.trainers) < 2:
        return not_checked("one rank trains")
    history: dict[bool, dict[Pair, list[tuple[int, bool]]]] = {True: {}, False: {}}
    stages = run.stages()
    for moment in (all_moments := moments(run)):
        for pair, is_declared, is_equal in _compare(moment, stages):
            history[is_declared].setdefault(pair, []).append((number(moment), is_equal))
    # With no library to say so, only those that began equal can be meant as copies.
    declared, alike = history[True], {pair: seen for pair, seen in history[False].items() if seen[0][1]}
    if not declared and not alike:
        return _judge_without_copies(run, bool(history[False]))
    found = [
        _judge_declared(run, declared, all_moments),
        _judge_undeclared(alike),
        _judge_twins(history[False], all_moments),
    ]
    if len(all_moments) < 2:
        return gravest([*found, not_checked("it takes two steps to see them part")])
    extent = f"{count(len({pair[0] for pair in (*declared, *alike)}), 'parameter')} on {len(run.trainers)} ranks"
    return gravest([*found, verified(f"{extent}, bit for bit before each of {count(run.step_count, 'step')}")])


def _compare(moment: Moment, stages: dict[int, int]) -> list[tuple[Pair, bool, bool]]:
    """Layers of different stages of a pipeline may have one name, and even begin alike."""
    found, firsts = [], {stages[rank]: rank for rank in sorted(moment, reverse=True)}
    for rank, step in moment.items():
        if (first := firsts[stages[rank]]) != rank:
            shared = step.update.loose.keys() & (loose := moment[first].update.loose).keys()
            found += [((name, first, rank), False, step.update.loose[name] == loose[name]) for name in sorted(shared)]
        for name, digest in step.update.weights.items():
            layout = step.layouts[name]
            is_declared = len(layout.replicas) > 1
            other = min(layout.replicas) if is_declared else first
            if other == rank or other not in moment or (theirs := moment[other].update.weights.get(name)) is None:
                continue
            if moment[other].layouts[name][:2] == layout[:2] and (is_declared or len(layout.team) == 1):
                found.append(((name, other, rank), is_declared, digest == theirs))
    return found


def _parted(history: dict[Pair, list[tuple[int, bool]]]) -> dict[Pair, int]:
    first = {pair: next((step for step, is_equal in seen if not is_equal), 0) for pair, seen in history.items()}
    return {pair: step for pair, step in sorted(first.items(), key=lambda each: each[1]) if step}


def _evidence(parted: dict[Pair, int]) -> str:
    (_, one, other), step = next(iter(parted.items()))
    names = dict.fromkeys(pair[0] for pair in parted)
    when = "from the start" if step == 1 else f"after step {step - 1}"
    return f"{some(names)} differ{'s' * (len(names) == 1)} between ranks {one} and {other} {when}"


def _meet_again(history: dict[Pair, list[tuple[int, bool]]], parted: dict[Pair, int]) -> bool:
    return all(any(is_equal and step > first for step, is_equal in history[pair]) for pair, first in parted.items())


def _judge_declared(run: Run, history: dict[Pair, list[tuple[int, bool]]], all_moments: list[Moment]) -> Finding | None:
    if not (parted := _parted(history)):
        return None
    (name, _, rank), step = next(iter(parted.items()))
    evidence, library = _evidence(parted), all_moments[-1][rank].layouts[name].library
    unsynced = {moment[rank].calls[-1].unsynced for moment in all_moments if moment[rank].calls}
    if "local SGD" in run.facts or _meet_again(history, parted):
        return note(evidence, *_LOCAL_SGD)
    if not any(unsynced) and all(map(_rewrites_its_weights, run.trainers)):
        cause = "Every rank changes its weights between steps, as with noise or a trial step that it takes back."
        return note(evidence, cause, "If they are meant to stay equal, change them alike on every rank.")
    if step == 1 and (found := cause_in_the_setup(library, True, ())):
        return wrong(evidence, *found)
    if "bypassed" in unsynced:
        cause = "The script calls the model inside DDP, so the gradients are never averaged."
        return wrong(evidence, cause, "Call the DDP wrapper, not its .module.")
    if "no_sync" in unsynced:  # A later step may yet average the weights.
        cause = "The last backward pass of a step is under no_sync(), so the gradients are not averaged."
        return (wrong if run.ran_to_its_end else note)(evidence, cause, "Leave no_sync() for the last micro-batch.")
    rates_differ = any(len({each.update.rates for each in moment.values()}) > 1 for moment in all_moments)
    if found := cause_in_the_setup(library, False, ["lr"] * rates_differ):
        return wrong(evidence, *found)
    cause = f"They are copies under {library}, but a rank changes them or their gradient, or they were unfrozen late."
    return wrong(evidence, cause, "Treat them alike on every rank, and set requires_grad before wrapping the model.")


def _rewrites_its_weights(trace: Trace) -> bool:
    own = [each.update for each in trace.steps if each.update.optimizer == 0]
    return len(own) > 2 and all(one.after != later.before for one, later in itertools.pairwise(own[-3:]))


def _judge_undeclared(history: dict[Pair, list[tuple[int, bool]]]) -> Finding | None:
    if not (parted := _parted(history)):
        return None
    if _meet_again(history, parted):
        return note(_evidence(parted), *_LOCAL_SGD)
    cause = "They began equal, and no library keeps them so. That is right for local SGD, or for a layer split by hand."
    return note(_evidence(parted), cause, "If they are meant as copies, sum or average their gradients over the ranks.")


def _judge_twins(history: dict[Pair, list[tuple[int, bool]]], all_moments: list[Moment]) -> Finding | None:
    """Ranks with the same inputs split the model by hand. Its equal matrices are suspect if their like are split."""
    kinds: dict[bool, dict[Pair, object]] = {True: {}, False: {}}
    for (name, one, other), seen in history.items():
        layout = all_moments[-1][one].layouts.get(name)
        inputs = ([[call.inputs for call in each[rank].calls] for rank in (one, other)] for each in all_moments)
        is_by_hand = not any(each.library for each in all_moments[-1][one].layouts.values())
        if layout and len(layout.shape) > 1 and is_by_hand and all(x and x == y for x, y in inputs):
            kinds[all(is_equal for _, is_equal in seen)][name, one, other] = layout.shape, name.split(".")[-2:]
    split = list(kinds[False].values())
    if not (twins := [pair for pair, kind in kinds[True].items() if kind in split or not split]):
        return None
    return note(
        f"ranks {twins[0][1]} and {twins[0][2]} have the same inputs, and stay equal in "
        + some(dict.fromkeys(pair[0] for pair in twins)),
        "If they are shards of a layer, they were seeded alike, so the layer has only the width of one.",
        "Initialize each rank's shard from a seed of its own.",
    )


def _judge_without_copies(run: Run, has_namesakes: bool) -> Finding:
    has_a_library = any(layout.library for trace in run.trainers for layout in trace.layouts.values())
    if has_namesakes and not (has_a_library or any(run.stages().values())):
        cause = "No library makes the ranks' models one. That is right for an ensemble, or a model split by hand."
        return note("the ranks have different weights from the start", cause, "For one model, wrap it in DDP or FSDP.")
    return not_checked("no two ranks hold the same part of a parameter")
