"""Does `patch_all()` change this run?"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from safe_modules._check.judges import comparison, count
from safe_modules._check.trace import Run


@dataclass(frozen=True)
class Patching:
    changes_run: bool | None
    """`None` if that cannot be told."""

    detail: str
    fired: tuple[str, ...] = ()


def judge(as_it_is: Run, patched: Run, run_again: Callable[[], Run | None]) -> Patching:
    """`run_again` repeats the unpatched run, to tell a fix's doing from a job that never repeats itself."""
    if (ending := _ending(patched)) != (own_ending := _ending(as_it_is)):
        furthest = max((trace.step_count for trace in as_it_is.ranks), default=0)
        if not ending and not patched.ran_to_its_end and patched.step_count <= furthest:
            return Patching(None, f"as it is, it {own_ending}; the patched run was stopped before that point")
        detail = f"as it is, it {own_ending or 'trains'}; patched, it {ending or 'trains'}"
        return Patching(True, f"{detail}: {patched.last_words}" if patched.error else detail)
    if trouble := as_it_is.trouble("steps") or patched.trouble("steps"):
        return Patching(None, trouble)
    difference, compared = comparison.first_difference(as_it_is, 0, patched)
    if not compared:
        return Patching(None, "there is no step to compare")
    if difference is None:
        has_other_length = as_it_is.step_count != patched.step_count
        # With no fix at work, it is the clock that ends the job.
        if has_other_length and as_it_is.ran_to_its_end and patched.ran_to_its_end and patched.fired:
            return Patching(True, f"it takes {count(patched.step_count, 'step')}, not {as_it_is.step_count}")
        steps = min(as_it_is.step_count, patched.step_count)
        return Patching(False, f"the same weights after each of {count(steps, 'step')}, bit for bit")
    where = f"{difference.what} of step {difference.ours.number}"
    if _may_be_timing(as_it_is, difference):
        return Patching(None, f"the runs first differ in {where}, but cudnn.benchmark picks its kernels by timing")
    if (control := run_again()) is None or not control.steps_of_all:
        return Patching(None, f"the runs first differ in {where}, and no other could be made from the same files")
    if comparison.first_difference(as_it_is, 0, control, compared)[0] is not None:
        return Patching(None, f"the runs first differ in {where}, but so do two unpatched ones")
    return Patching(True, f"the first change is to {where}")


def judge_restart(as_it_is: Run, patched: Run) -> Patching | None:
    """For runs that were alike up to the save, and made it after the same step."""
    if bool(as_it_is.steps_of_all) != bool(patched.steps_of_all):
        return Patching(True, f"only the {'patched' if patched.steps_of_all else 'unpatched'} restart trains")
    difference, _ = comparison.first_difference(as_it_is, 0, patched)
    if difference is None or _may_be_timing(as_it_is, difference):
        return None
    return Patching(True, f"the first change is to {difference.what} after a restart")


def _may_be_timing(run: Run, difference: comparison.Difference) -> bool:
    """Two unpatched runs may well pick the same kernels, and a third others."""
    return "cudnn.benchmark" in run.facts and difference.what in (comparison.GRADIENT, comparison.ROUNDING)


def _ending(run: Run) -> str:
    return "hangs" if run.is_deadlocked else "fails" if run.error else ""
