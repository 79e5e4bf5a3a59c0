"""The runs that one check makes, and the report that comes of them."""

from __future__ import annotations

import dataclasses
import functools
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from safe_modules._check import records as r
from safe_modules._check import verdicts
from safe_modules._check.job import Job
from safe_modules._check.judges import NAMES, PATCHING, Finding, comparison, count, not_checked, patching, resume, wrong
from safe_modules._check.judges.gradients import FORWARD_DIFFERS
from safe_modules._check.judges.patching import Patching
from safe_modules._check.supervisor import Supervisor
from safe_modules._check.trace import STEPS_AFTER_A_SAVE, Run
from safe_modules._check.verdicts import BY_EPOCH, REPLAYED, Report, judge_run, replayed, report_of_one_run

LEAST_STEPS, MOST_STEPS, QUICK_SECONDS = 6, 512, 8
"""By default a job goes on for as long as that is cheap, since some faults wait for an epoch's end or a save."""


@dataclass(frozen=True)
class Request:
    command: Sequence[str]
    memory: int
    timeout: float
    resume_command: Sequence[str] | None = None
    steps: int | None = None
    only: Sequence[str] = (*NAMES, PATCHING)


@dataclass
class _Side:
    """The command as it is, or patched."""

    run: Run
    is_patched: bool
    findings: dict[str, Finding] = field(default_factory=dict)
    with_short_epochs: Run | None = None
    restarted: Run | None = None
    restarted_from: int = -1
    is_judged: bool = False

    @property
    def title(self) -> str:
        return "patched" if self.is_patched else "as it is"

    @property
    def fired(self) -> set[str]:
        return set().union(*(run.fired for run in (self.run, self.with_short_epochs, self.restarted) if run))


class Procedure:
    def __init__(self, job: Job, request: Request, show: Callable[[str], None]) -> None:
        self._job, self._request, self._show, self._only = job, request, show, request.only
        self._orders = r.Orders(
            limit=request.steps or (LEAST_STEPS if job.is_in_place else MOST_STEPS),
            seed=random.getrandbits(32),
            replay_bytes=None if REPLAYED.isdisjoint(request.only) else request.memory,
            forces_save="resume" in request.only and not job.is_in_place,  # It could rotate a real checkpoint away.
            takes_snapshots="resume" in request.only,
        )

    def carry_out(self) -> Report:
        quick_steps = None if self._request.steps or self._job.is_in_place else (LEAST_STEPS, QUICK_SECONDS)
        own = _Side(self._run("as it is", False, self._orders, quick_steps=quick_steps), False)
        if own.run.error and any(save.forced for saves in own.run.saves.values() for save in saves):
            # A callback may take for granted that an evaluation comes before each save.
            self._orders = dataclasses.replace(self._orders, forces_save=False)
            own = _Side(self._run("as it is, with no early save", False, self._orders, quick_steps=quick_steps), False)
        error = verdicts.why_unobserved(own.run)
        if error and not any(trace.calls or trace.backwards for trace in own.run.ranks):
            return report_of_one_run(own.run, judge_run(own.run, error, self._only), error, error)
        self._judge_training(own, error)
        if self._job.is_in_place and not error:  # Before the patched run can change the files.
            self._judge_later_runs(own, lambda: True)
        if PATCHING not in self._only:
            self._orders = dataclasses.replace(self._orders, limit=own.run.step_count)
            self._judge_later_runs(own, functools.partial(self._starts_alike, own.run))
            return report_of_one_run(own.run, own.findings, error, "no patched run was asked for")

        # A patched run that is to show a cure must go past the step at which the first one stopped.
        furthest = max(trace.step_count for trace in own.run.ranks)
        limit = max(furthest + 2, LEAST_STEPS) if own.run.is_deadlocked or own.run.error else max(own.run.step_count, 1)
        self._orders = dataclasses.replace(self._orders, limit=limit + own.run.ran_to_its_end)
        patched = _Side(self._run("patched", True, self._orders), True)
        self._judge_training(patched, verdicts.why_unobserved(patched.run), like=own)
        changes = self._judge_patching(own, patched)

        starts_alike = changes.changes_run is not None or _start_alike(own.run, patched.run)
        self._judge_later_runs(own, lambda: starts_alike)
        self._judge_later_runs(patched, lambda: starts_alike, like=own)
        if changes.changes_run is False and own.restarted and patched.restarted:
            has_a_cause = patched.fired or own.findings["resume"].verdict != patched.findings["resume"].verdict
            if has_a_cause and own.restarted_from == patched.restarted_from:  # Saves may go by the clock.
                changes = patching.judge_restart(own.restarted, patched.restarted) or changes
        if "gradients" in self._only:
            _compare_forward_passes(own, patched, changes)
        changes = dataclasses.replace(changes, fired=tuple(sorted(patched.fired)))
        ours, theirs = ({name: side.findings[name] for name in NAMES if name in self._only} for side in (own, patched))
        output = own.run.output if error else ""
        return Report(ours, theirs, changes, len(own.run.ranks), own.run.step_count, error, output)

    def _starts_alike(self, run: Run) -> bool:
        orders = dataclasses.replace(self._orders, limit=1, replay_bytes=None, takes_snapshots=False, forces_save=False)
        return _start_alike(run, self._run("as it is, again", False, orders))

    def _run(
        self,
        title: str,
        is_patched: bool,
        orders: r.Orders,
        restarting: tuple[Sequence[str], Run] | None = None,
        quick_steps: tuple[int, float] | None = None,
    ) -> Run:
        supervisor = Supervisor(self._job, orders, lambda news: self._show(f"{title}: {news}"), self._request.timeout)
        supervisor.quick_steps = quick_steps
        if restarting is None:
            return supervisor.run(self._request.command, is_patched=is_patched)
        return supervisor.run(restarting[0], is_patched=is_patched, layers=restarting[1].snapshot)

    def _judge_training(self, side: _Side, error: str, like: _Side | None = None) -> None:
        run, names = side.run, set(self._only)
        if like is not None and not error and run.steps_of_all and _is_the_same(like.run, run):
            side.findings = {name: like.findings[name] for name in names & REPLAYED}
        replay = functools.partial(replayed, self._job, run, self._request.timeout, self._show)
        side.findings |= judge_run(run, error, names - side.findings.keys(), replay)
        if like is not None and not (run.ran_to_its_end or error) and run.step_count < like.run.step_count:
            cured = (name for name in side.findings if side.findings[name].verdict == "verified")
            short = not_checked(f"the patched run stopped after {count(run.step_count, 'step')}")
            side.findings |= {name: short for name in cured if like.findings[name].verdict == "wrong"}
        self._job.discard(run.folder / "store")
        self._job.discard(run.layers)

    def _judge_patching(self, own: _Side, patched: _Side) -> Patching:
        orders = dataclasses.replace(self._orders, replay_bytes=None, takes_snapshots=False)
        run_again = functools.partial(self._run, "as it is, again", False, orders)
        if not (self._job.is_in_place and (own.run.saves or patched.run.saves)):
            return patching.judge(own.run, patched.run, run_again)
        # The files have changed, so the patched run began where the restart did, if it resumes at all.
        has_started_over = comparison.first_difference(own.run, 0, patched.run, 1)[0] is None
        peer = own.run if has_started_over or not own.restarted else own.restarted
        return patching.judge(peer, patched.run, lambda: None)

    def _judge_later_runs(self, side: _Side, starts_alike: Callable[[], bool], like: _Side | None = None) -> None:
        """The restart, and the run with short epochs that may be needed to reach a save or a second epoch."""
        if side.is_judged or side.run.steps_of_all == 0 or verdicts.why_unobserved(side.run):
            return
        side.is_judged, orders = True, dataclasses.replace(self._orders, replay_bytes=None)
        is_wanted = not {*BY_EPOCH, "resume"}.isdisjoint(self._only) and (like is None or like.restarted)
        if is_wanted and self._has_longer_epochs(side.run):
            orders = dataclasses.replace(orders, limit=LEAST_STEPS + 1, cuts_epochs=True)
            side.with_short_epochs = self._run(f"{side.title}, with short epochs", side.is_patched, orders)
            side.findings |= judge_run(side.run, "", BY_EPOCH.intersection(self._only), None, side.with_short_epochs)
        if "resume" in self._only:
            side.findings["resume"] = self._judge_resume(side, orders, starts_alike)

    def _judge_resume(self, side: _Side, orders: r.Orders, starts_alike: Callable[[], bool]) -> Finding:
        if self._job.is_in_place and side.is_patched:
            return not_checked("with --in-place, the patched run cannot start from the same files")
        original = side.run
        if side.with_short_epochs and not resume.why_no_restart(side.with_short_epochs, False):
            original = side.with_short_epochs
        if reason := resume.why_no_restart(original, self._job.is_in_place):
            return not_checked(reason)
        own_command = self._request.resume_command
        command = resume.with_the_checkpoint(own_command, original) if own_command else self._request.command
        if command is None:
            return not_checked("the save went to no named file, so there is none to put in --resume-command")
        # A real restart would not draw what the first run drew from a generator that is not seeded.
        orders = dataclasses.replace(
            orders, limit=STEPS_AFTER_A_SAVE, seed=orders.seed + 1, forces_save=False, takes_snapshots=False
        )
        side.restarted = self._run(f"{side.title}, restarted", side.is_patched, orders, (command, original))
        side.restarted_from = original.paused_at
        restart = resume.Restart(original, side.restarted, own_command is not None, original is not side.run)
        finding = resume.judge(restart)
        if finding.verdict == "wrong" and not starts_alike():
            finding = resume.judge(dataclasses.replace(restart, starts_alike=False))
        self._job.discard(side.restarted.layers)
        return finding

    def _has_longer_epochs(self, run: Run) -> bool:
        """Than the steps that were run, for a script that may save or reshuffle only at their end."""
        has_stopped = run.ran_to_its_end or run.is_deadlocked or run.error
        has_checkpoint = any(save.has_optimizer for saves in run.saves.values() for save in saves)
        is_own_loop = "loader" in run.facts and "Trainer" not in run.facts
        return is_own_loop and not (has_stopped or has_checkpoint or self._job.is_in_place)


def _start_alike(run: Run, other: Run) -> bool:
    difference, _ = comparison.first_difference(run, 0, other, 1)
    return not difference or difference.what not in (comparison.WEIGHTS, comparison.BATCH, comparison.RANDOM)


def _is_the_same(run: Run, other: Run) -> bool:
    """Then a replay of the other would find nothing new."""
    replayed = [[step.update.gradients for step in each.trainers[0].steps] for each in (run, other) if each.trainers]
    difference, compared = comparison.first_difference(run, 0, other)
    seconds = [[each.call for trace in each_run.ranks for each in trace.second_calls] for each_run in (run, other)]
    outputs = [[call.recording and call.recording.outputs for call in calls] for calls in seconds]
    is_alike = difference is None and compared > 0 and replayed[0][:compared] == replayed[1][:compared]
    return is_alike and outputs[0] == outputs[1] and not run.error


def _compare_forward_passes(own: _Side, patched: _Side, changes: Patching) -> None:
    """A wrong forward pass looks like one that cannot be replayed, except beside a patched one that matches."""
    ours, theirs = own.findings["gradients"], patched.findings["gradients"]
    if ours.detail.startswith(FORWARD_DIFFERS) and theirs.verdict == "verified" and changes.changes_run:
        own.findings["gradients"] = wrong(ours.detail, "The parallel library changes what the model computes.", "")
