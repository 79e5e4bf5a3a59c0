"""Watches one run: says how far it goes, copies its files after a save, and ends it."""

from __future__ import annotations

import dataclasses
import re
import subprocess
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from safe_modules._check import records as r
from safe_modules._check.job import Job
from safe_modules._check.judges import hang
from safe_modules._check.trace import STEPS_AFTER_A_SAVE, Reader, Run, give_orders

_POLL_SECONDS = 0.03
_STRAGGLER_SECONDS, _UNSEEN_RANKS_SECONDS = 60, 10
_LOG_LINES, _LOG_BYTES = 40, 1 << 16


@dataclass
class Supervisor:
    job: Job
    orders: r.Orders
    show: Callable[[str], None]
    timeout: float
    """For each step, and for the start."""

    quick_steps: tuple[int, float] | None = None
    """Lower the limit to this many steps, once the job has trained for this many seconds."""

    def run(
        self, command: Sequence[str], *, is_patched: bool, layers: Path | None = None, part: Path | None = None
    ) -> Run:
        """With a `part` of a recording, the other nodes' ranks are read too, as far as the folder is shared."""
        run = Run(part or self.job.new_folder("run"), layers or self.job.new_folder("layers"))
        give_orders(run.folder, self.orders)
        reader = Reader(part.parent, "part-*/*.trace") if part else Reader(run.folder, "*.trace")
        environment = self.job.environment(run.folder, is_patched=is_patched)
        with self.job.start(command, environment, run.folder, run.layers) as process:
            self._watch(run, reader, process)
        if run.error and not run.output:
            run.output = _end_of(run.folder / "log")
        return run

    def _watch(self, run: Run, reader: Reader, process: subprocess.Popen[bytes]) -> None:
        progress, progress_time, training_since, steps_for_saves = -1, 0.0, None, 0
        while True:
            code = process.poll()
            run.ranks, now = reader.read(), time.monotonic()
            if (done := sum(len(trace.backwards) + len(trace.steps) for trace in run.ranks)) != progress:
                progress, progress_time = done, now
                self.show(f"step {run.step_count + 1}" if done else "starting")
            if code is not None or any(trace.failure for trace in run.ranks):
                return _conclude(run, code)
            if hang.is_deadlocked(run.ranks, now):
                run.is_deadlocked = True
                return
            training_since = training_since or (now if run.step_count else None)
            if self.quick_steps and training_since and now - training_since > self.quick_steps[1]:
                furthest = max(trace.step_count for trace in run.ranks)
                self._order(run, limit=max(self.quick_steps[0], furthest + 1, steps_for_saves))
                self.quick_steps = None
            steps_for_saves = self._follow_saves(run, steps_for_saves)
            if self._is_done(run, now - progress_time):
                return
            if now - progress_time > self.timeout:
                run.has_timed_out, run.error = True, f"made no progress for {self.timeout:g} seconds"
                run.error += f": {hang.whereabouts(run.ranks)}" * bool(run.ranks)
                return
            time.sleep(_POLL_SECONDS)

    def _order(self, run: Run, **changes: int) -> None:
        self.orders = dataclasses.replace(self.orders, **changes)  # type: ignore[arg-type]
        give_orders(run.folder, self.orders)

    def _follow_saves(self, run: Run, steps_for_saves: int) -> int:
        if not self.orders.takes_snapshots or not run.saves or not (trainers := run.trainers):
            return steps_for_saves
        longest = max(trainers, key=lambda trace: len(trace.steps))
        if not steps_for_saves:
            steps_for_saves = max(step.number for step in longest.steps[: min(run.saves)]) + STEPS_AFTER_A_SAVE
        if (paused_at := run.paused_at) > self.orders.snapshot_taken:
            # A rank that has taken this step too has finished its part of the save.
            if all(len(trace.steps) >= paused_at or trace.has_ended or trace.waiting.collectives for trace in trainers):
                if not self.job.is_in_place:
                    self.show("copying the checkpoint")
                    run.snapshot = self._copy(run.layers, over=run.snapshot)
                taken = max(step.number for step in longest.steps[:paused_at])
                steps_for_saves = max(steps_for_saves, taken + STEPS_AFTER_A_SAVE - 1)
                self._order(run, snapshot_taken=paused_at, limit=max(self.orders.limit, steps_for_saves))
        elif steps_for_saves > self.orders.limit:
            self._order(run, limit=steps_for_saves)
        return steps_for_saves

    def _copy(self, layers: Path, over: Path | None) -> Path | None:
        """`cp` keeps what `shutil` would not: the device files by which an overlay marks a deletion."""
        if over is not None:
            self.job.discard(over)
        copy = self.job.new_folder("layers")
        for _ in range(3):  # A temporary file may vanish meanwhile.
            command = ["cp", "--archive", "--reflink=auto", "--no-target-directory", layers, copy]
            if subprocess.run(command, capture_output=True).returncode == 0:  # type: ignore[arg-type]
                return copy
        return None

    def _is_done(self, run: Run, idle_seconds: float) -> bool:
        """A rank that is still busy may be saving."""
        busy = [trace for trace in run.ranks if trace.parked_at < self.orders.limit and not trace.has_ended]
        if not any(trace.parked_at >= self.orders.limit for trace in run.ranks):
            return False
        if len(run.ranks) < run.ranks[0].hello.world_size and idle_seconds < _UNSEEN_RANKS_SECONDS:
            return False  # Those of another node may still be in the last step.
        return all(trace.waiting.collectives for trace in busy) or idle_seconds > _STRAGGLER_SECONDS


def _conclude(run: Run, code: int | None) -> None:
    all_ended = bool(run.ranks) and all(trace.has_ended for trace in run.ranks)
    if run.blame_the_first_failure():
        return
    if code == 0 or (all_ended and re.search("SIGABRT|terminate called", _end_of(run.folder / "log"))):
        run.ran_to_its_end = True  # gloo now and then aborts a process as Python shuts down.
    else:
        run.error = f"exited with {code}"


def _end_of(log: Path) -> str:
    with log.open("rb") as file:
        file.seek(max(0, log.stat().st_size - _LOG_BYTES))
        text = file.read().decode(errors="replace")
    # What torchrun says after a rank's error would push that off the screen.
    own = re.split(r"(?m)^[WE]\d{4} .*torch/distributed/elastic/.*$", text)[0]
    return "\n".join((own if "Error" in own else text).splitlines()[-_LOG_LINES:])
