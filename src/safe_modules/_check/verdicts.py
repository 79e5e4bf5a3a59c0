"""Gives one run to the judges, with a replay if they need one."""

from __future__ import annotations

import dataclasses
import os
import pickle
import subprocess
import sys
from collections.abc import Callable, Collection
from dataclasses import dataclass

from safe_modules._check import launchers
from safe_modules._check import records as r
from safe_modules._check.job import TRACKERS_OFF, Job, python_calling
from safe_modules._check.judges import (
    NAMES,
    Finding,
    count,
    data,
    gradients,
    hang,
    learning,
    not_checked,
    optimizer,
    replicas,
    updates,
)
from safe_modules._check.judges.patching import Patching
from safe_modules._check.replay.plan import Replay, plan, read_outcomes
from safe_modules._check.trace import Run

REPLAYED, BY_EPOCH = {"gradients", "updates"}, {"data", "learning"}


@dataclass
class Report:
    as_it_is: dict[str, Finding]
    patched: dict[str, Finding]
    patching: Patching
    ranks: int
    steps: int
    error: str = ""
    """Why the job could not be observed."""

    output: str = ""


def report_of_one_run(run: Run, findings: dict[str, Finding], error: str, why_not_patched: str) -> Report:
    ours = {name: findings[name] for name in NAMES if name in findings}
    theirs, output = dict.fromkeys(ours, not_checked(why_not_patched)), run.output if error else ""
    return Report(ours, theirs, Patching(None, why_not_patched), len(run.ranks), run.step_count, error, output)


def judge_run(
    run: Run,
    error: str,
    names: Collection[str],
    replay: Callable[[], Replay] | None = None,
    with_short_epochs: Run | None = None,
) -> dict[str, Finding]:
    """`resume` takes another run, so it is only ever "not checked" here."""
    found = dict.fromkeys(set(NAMES).intersection(names), not_checked(error or "it hangs before its first step"))
    if not error and "hang" in names:
        found["hang"] = hang.judge(run)
    if error or not run.steps_of_all:
        return found
    outcomes = replay() if replay and not REPLAYED.isdisjoint(names) else plan(run)
    judges: dict[str, Callable[[], Finding]] = {
        "replicas": lambda: replicas.judge(run),
        "data": lambda: data.judge(run, with_short_epochs),
        "optimizer": lambda: optimizer.judge(run),
        "learning": lambda: learning.judge(run, with_short_epochs),
        "gradients": lambda: gradients.judge(run, outcomes),
        "updates": lambda: updates.judge(run, outcomes),
        "resume": lambda: not_checked("one run was recorded, and no restart"),
    }
    return found | {name: _within_sight(run, judge) for name, judge in judges.items() if name in names}


def _within_sight(run: Run, judge: Callable[[], Finding]) -> Finding:
    try:
        finding = judge()
    except Exception as error:  # A traceback would lose the other verdicts, and exit as "wrong" does.
        return not_checked(f"safe_modules failed to judge this job, with {error!r}. Please report that")
    if finding.verdict != "wrong" or r.GRAPHED not in run.facts:
        return finding
    return dataclasses.replace(finding, verdict="note", detail=f"{finding.detail}; but a CUDA graph hid some steps")


def replayed(job: Job, run: Run, timeout: float, show: Callable[[str], None]) -> Replay:
    """This runs the script's own code, from the run's store."""
    replay = plan(run)
    if not (tasks := [*replay.tasks, *replay.update_tasks]):
        return replay
    show("replaying the first steps in one process")
    hello = run.trainers[0].hello
    # A recording may be judged on a machine that has the job's libraries in another place.
    python, path = (hello.python, hello.path) if os.path.exists(hello.python) else (sys.executable, [".", *sys.path])
    folder = hello.folder if os.path.isdir(hello.folder) else os.getcwd()
    (run.folder / "tasks").write_bytes(pickle.dumps((path, folder, tasks)))
    replay.why_not = "the replay did not finish, perhaps for lack of memory"
    command = [*python_calling(python, "replay"), str(run.folder)]
    with job.start(command, os.environ | TRACKERS_OFF, run.folder, run.layers) as process:
        try:
            process.wait(timeout * len(tasks))
        except subprocess.TimeoutExpired:
            replay.why_not = "the replay took too long"
    outcomes = read_outcomes(run.folder)
    replay.outcomes = dict(zip(replay.tasks, outcomes, strict=False))
    replay.updates = list(zip(replay.update_tasks, outcomes[len(replay.tasks) :], strict=False))
    return replay


def why_unobserved(run: Run) -> str:
    if run.is_deadlocked or hang.was_left_waiting(run):
        return ""
    if (refused := launchers.what_was_refused(run.folder)) and not run.trainers:
        return f"the command {launchers.why_refused(refused)}"
    if run.error:
        return f"the command {run.error}"
    if not run.ranks:
        return "no Python process was seen to train with torch. One in a container, or under -I or -E, is out of reach"
    if (size := max(trace.hello.world_size for trace in run.ranks)) > len(run.ranks):
        return f"only {len(run.ranks)} of {size} ranks were seen. {launchers.RECORD}"
    if not run.trainers and r.GRAPHED in run.facts:
        return "the command takes all its steps in a CUDA graph, where they cannot be seen"
    if not run.trainers:
        passes = max(len(trace.backwards) for trace in run.ranks)
        return f"the command made {count(passes, 'backward pass')} and no step of an optimizer"
    return ""
