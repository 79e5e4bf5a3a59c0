"""The runs that one check makes, and the report that comes of them."""

from __future__ import annotations

import dataclasses
import functools
import pickle
import random
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from safe_modules._check import launchers
from safe_modules._check import records as r
from safe_modules._check.job import Job, python_calling
from safe_modules._check.judges import (
    Finding,
    comparison,
    count,
    data,
    gradients,
    hang,
    not_checked,
    optimizer,
    patching,
    replicas,
    resume,
    wrong,
)
from safe_modules._check.judges.patching import Patching
from safe_modules._check.replay.plan import plan, read_outcomes
from safe_modules._check.supervisor import Supervisor
from safe_modules._check.trace import STEPS_AFTER_A_SAVE, Run

NAMES = ("replicas", "data", "optimizer", "gradients", "resume", "hang")
LEAST_STEPS, MOST_STEPS, QUICK_SECONDS = 6, 512, 8
"""By default a job goes on for as long as that is cheap, since some faults wait for an epoch's end or a save."""


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    memory: int
    timeout: float
    resume_command: Sequence[str] | None = None
    steps: int | None = None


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


@dataclass
class _Side:
    """The command as it is, or patched."""

    run: Run
    is_patched: bool
    findings: dict[str, Finding] = field(default_factory=dict)
    with_short_epochs: Run | None = None
    restarted: Run | None = None
    restarted_from: int = -1

    @property
    def fired(self) -> set[str]:
        return set().union(*(run.fired for run in (self.run, self.with_short_epochs, self.restarted) if run))


class Procedure:
    def __init__(self, job: Job, request: Request, show: Callable[[str], None]) -> None:
        self._job, self._request, self._show = job, request, show
        self._orders = r.Orders(
            limit=request.steps or (LEAST_STEPS if job.is_in_place else MOST_STEPS),
            seed=random.getrandbits(32),
            replay_bytes=request.memory,
            forces_save=not job.is_in_place,  # It could rotate a real checkpoint away.
            takes_snapshots=True,
        )

    def carry_out(self) -> Report:
        quick_steps = None if self._request.steps or self._job.is_in_place else (LEAST_STEPS, QUICK_SECONDS)
        own = _Side(self._run("as it is", False, self._orders, quick_steps=quick_steps), False)
        if own.run.error and any(save.forced for saves in own.run.saves.values() for save in saves):
            # A callback may take for granted that an evaluation comes before each save.
            self._orders = dataclasses.replace(self._orders, forces_save=False)
            own = _Side(self._run("as it is, with no early save", False, self._orders, quick_steps=quick_steps), False)
        error = _why_unobserved(own.run)
        if error and not any(trace.calls or trace.backwards for trace in own.run.ranks):
            unchecked = dict.fromkeys(NAMES, not_checked(error))
            return Report(unchecked, unchecked, Patching(None, error), len(own.run.ranks), 0, error, own.run.output)
        self._judge_training(own, error)
        if self._job.is_in_place and not error:  # Before the patched run can change the files.
            self._judge_resume(own, starts_alike=True)

        has_stopped = own.run.is_deadlocked or own.run.error
        limit = max(own.run.step_count, min(self._orders.limit, LEAST_STEPS) if has_stopped else 1)
        self._orders = dataclasses.replace(self._orders, limit=limit + own.run.ran_to_its_end)
        patched = _Side(self._run("patched", True, self._orders), True)
        self._judge_training(patched, _why_unobserved(patched.run), like=own)
        changes = self._judge_patching(own, patched)

        difference, _ = comparison.first_difference(own.run, 0, patched.run, 1)
        starts_alike = changes.changes_run is not None or not difference or difference.what not in _START
        for side in (own, patched):
            if "resume" not in side.findings:
                self._judge_resume(side, starts_alike, own if side is patched else None)
                side.findings["data"] = data.judge(side.run, side.with_short_epochs)
        has_a_cause = patched.fired or own.findings["resume"].verdict != patched.findings["resume"].verdict
        is_comparable = has_a_cause and own.restarted_from == patched.restarted_from  # Saves may go by the clock.
        if changes.changes_run is False and is_comparable and own.restarted and patched.restarted:
            changes = patching.judge_restart(own.restarted, patched.restarted) or changes
        _compare_forward_passes(own, patched, changes)
        changes = dataclasses.replace(changes, fired=tuple(sorted(patched.fired)))
        ours, theirs = ({name: side.findings[name] for name in NAMES} for side in (own, patched))
        output = own.run.output if error else ""
        return Report(ours, theirs, changes, len(own.run.ranks), own.run.step_count, error, output)

    def _run(
        self,
        title: str,
        is_patched: bool,
        orders: r.Orders,
        restarting: Run | None = None,
        quick_steps: tuple[int, float] | None = None,
    ) -> Run:
        supervisor = Supervisor(self._job, orders, lambda news: self._show(f"{title}: {news}"), self._request.timeout)
        supervisor.quick_steps = quick_steps
        if restarting is None:
            return supervisor.run(self._request.command, is_patched=is_patched)
        command = self._request.resume_command or self._request.command
        return supervisor.run(command, is_patched=is_patched, layers=restarting.snapshot)

    def _judge_training(self, side: _Side, error: str, like: _Side | None = None) -> None:
        run = side.run
        if error or not run.steps_of_all:
            side.findings = dict.fromkeys(NAMES, not_checked(error or "it hangs before its first step"))
        else:
            is_the_same = like is not None and _is_the_same(like.run, run)
            side.findings = {
                "replicas": replicas.judge(run),
                "data": data.judge(run, None),
                "optimizer": optimizer.judge(run),
                "gradients": like.findings["gradients"] if like and is_the_same else self._judge_gradients(run),
            }
        if not error:
            side.findings["hang"] = hang.judge(run)
        self._job.discard(run.folder / "store")
        self._job.discard(run.layers)

    def _judge_gradients(self, run: Run) -> Finding:
        planned, outcomes = plan(run), {}
        if tasks := list(dict.fromkeys(each.task for each in planned.values())):
            self._show("replaying the first steps in one process")
            hello = run.trainers[0].hello
            (run.folder / "tasks").write_bytes(pickle.dumps((hello.path, hello.folder, tasks)))
            command = [*python_calling(hello.python, "replay"), str(run.folder)]
            with self._job.start(command, self._job.replay_environment(), run.folder, run.layers) as process:
                try:
                    process.wait(self._request.timeout * len(tasks))
                except subprocess.TimeoutExpired:
                    return not_checked("the replay took too long")
            outcomes = dict(zip(tasks, read_outcomes(run.folder), strict=False))
        return gradients.judge(run, planned, outcomes)

    def _judge_patching(self, own: _Side, patched: _Side) -> Patching:
        orders = dataclasses.replace(self._orders, replay_bytes=None, takes_snapshots=False)
        run_again = functools.partial(self._run, "as it is, again", False, orders)
        if not (self._job.is_in_place and (own.run.saves or patched.run.saves)):
            return patching.judge(own.run, patched.run, run_again)
        # The files have changed, so the patched run began where the restart did, if it resumes at all.
        has_started_over = comparison.first_difference(own.run, 0, patched.run, 1)[0] is None
        peer = own.run if has_started_over or not own.restarted else own.restarted
        return patching.judge(peer, patched.run, lambda: None)

    def _judge_resume(self, side: _Side, starts_alike: bool, like: _Side | None = None) -> None:
        if self._job.is_in_place and side.is_patched:
            side.findings["resume"] = not_checked("with --in-place, the patched run cannot start from the same files")
            return
        title, original = "patched" if side.is_patched else "as it is", side.run
        quiet = dataclasses.replace(self._orders, replay_bytes=None)
        reason = resume.why_no_restart(original, self._job.is_in_place)
        if self._has_longer_epochs(original) and (like is None or like.restarted):
            quiet = dataclasses.replace(quiet, limit=LEAST_STEPS + 1, cuts_epochs=True)
            side.with_short_epochs = self._run(f"{title}, with short epochs", side.is_patched, quiet)
            if not resume.why_no_restart(side.with_short_epochs, False):
                original, reason = side.with_short_epochs, ""
        if reason:
            side.findings["resume"] = not_checked(reason)
            return
        # A real restart would not draw what the first run drew from a generator that is not seeded.
        orders = dataclasses.replace(
            quiet, limit=STEPS_AFTER_A_SAVE, seed=quiet.seed + 1, forces_save=False, takes_snapshots=False
        )
        side.restarted = self._run(f"{title}, restarted", side.is_patched, orders, restarting=original)
        side.restarted_from = original.paused_at
        has_own_command = self._request.resume_command is not None
        restart = resume.Restart(original, side.restarted, has_own_command, original is not side.run, starts_alike)
        side.findings["resume"] = resume.judge(restart)
        self._job.discard(side.restarted.layers)

    def _has_longer_epochs(self, run: Run) -> bool:
        """Than the steps that were run, for a script that may save or reshuffle only at their end."""
        has_stopped = run.ran_to_its_end or run.is_deadlocked or run.error
        has_checkpoint = any(save.has_optimizer for saves in run.saves.values() for save in saves)
        is_own_loop = "loader" in run.facts and "Trainer" not in run.facts
        return is_own_loop and not (has_stopped or has_checkpoint or self._job.is_in_place)


_START = (comparison.WEIGHTS, comparison.BATCH, comparison.RANDOM)


def _why_unobserved(run: Run) -> str:
    if run.is_deadlocked or hang.was_left_waiting(run):
        return ""
    if (refused := launchers.what_was_refused(run.folder)) and not run.trainers:
        return (
            f"the command was kept from running {refused} out of reach, where your files are not protected. Check the "
            "command that one machine runs, with no hostfile"
        )
    if run.error:
        return f"the command {run.error}"
    if not run.ranks:
        return "no Python process was seen to train with torch. One in a container, or under -I or -E, is out of reach"
    if (size := max(trace.hello.world_size for trace in run.ranks)) > len(run.ranks):
        return f"only {len(run.ranks)} of {size} ranks were seen, and a check is for one machine"
    if not run.trainers:
        passes = max(len(trace.backwards) for trace in run.ranks)
        return f"the command made {count(passes, 'backward pass')} and no step of an optimizer"
    return ""


def _is_the_same(run: Run, other: Run) -> bool:
    """Then a replay of the other would find nothing new."""
    replayed = [[step.update.gradients for step in each.trainers[0].steps] for each in (run, other) if each.trainers]
    difference, compared = comparison.first_difference(run, 0, other)
    return difference is None and compared > 0 and replayed[0][:compared] == replayed[1][:compared] and not run.error


def _compare_forward_passes(own: _Side, patched: _Side, changes: Patching) -> None:
    """A wrong forward pass looks like one that cannot be replayed, except beside a patched one that matches."""
    ours, theirs = own.findings["gradients"], patched.findings["gradients"]
    if ours.detail.startswith(gradients.FORWARD_DIFFERS) and theirs.verdict == "verified" and changes.changes_run:
        own.findings["gradients"] = wrong(ours.detail, "The parallel library changes what the model computes.", "")
