"""What the fixes did in this process, and the one place from which the user is told."""

from __future__ import annotations

import contextlib
import itertools
import os
import sys
from collections.abc import Iterable
from typing import Any, Literal, TypeVar

from safe_modules._runtime import job

Kind = Literal["repairs", "refuses", "warns"]
Error = TypeVar("Error", bound=BaseException)

_counts: dict[str | None, int] = {}
_kinds: dict[str | None, set[Kind]] = {}
_logged: set[tuple[str | None, str]] = set()
_gaps: dict[str | None, str] = {}

job_report: Any = None
"""The `JobReport` of this process, if one is kept."""


class Reporter:
    """Speaks for one fix, or with no id for a drop-in. A message says what happened, and what to do."""

    def __init__(self, id: str | None = None) -> None:
        self._id = id

    def repaired(self, message: str) -> None:
        """Count one repair, and log it if it is the first. Unless it ends in a full stop, no action is needed."""
        _repaired(self._id, message)

    def warn(self, message: str, *, topic: str | None = None, every_time: bool = False) -> None:
        """Count one warning, and log it if it is the first on its topic. By default each wording is a topic."""
        _count(self._id, "warns", 1, message)
        _log(self._id, message, None if every_time else topic or message, is_routine=False)

    def report_finding(self, message: str, fields: dict[str, Any]) -> str:
        """A warning that this rank gives for all. The log record has the fields as `finding`. Returns the line."""
        import logging

        finding, line = {"id": self._id, **fields}, labelled(self._id, message, with_line=False)
        _count(self._id, "warns", 1, message, finding)
        logging.getLogger("safe_modules").warning("%s", line, extra={"finding": finding})
        return line

    def refusal(self, message: str, kind: type[Exception] = RuntimeError) -> Exception:
        """The error to raise for a run that is certainly wrong."""
        _count(self._id, "refuses", 1, message)
        return deliberate(kind(labelled(self._id, message)))

    def tell(self, message: str) -> None:
        """Log, once, something that is no intervention, such as where the fix does not reach."""
        if job_report is not None and (self._id, message) not in _logged:
            job_report.note(self._id, "notes", 1, message)
        _log(self._id, message, message)

    def is_off_for(self, message: str) -> None:
        """Show, in `status()` and the report, where the fix leaves this job to stock. Nothing is logged."""
        if _gaps.get(self._id) != message:
            _gaps[self._id] = message
            if job_report is not None:
                job_report.note(self._id, "notes", 1, message)
                job_report.refresh()

    def tally(self, repairs: int) -> None:
        """For a repair that is counted before it is known to be one, and may be taken back."""
        _count(self._id, "repairs", repairs, "")

    def describe_repair(self, message: str) -> None:
        """The log line of a repair that `tally` has counted."""
        _count(self._id, "repairs", 0, message)
        _log(self._id, message, "repairs" if self._id else message)


def _repaired(fix_id: str | None, message: str) -> None:
    _count(fix_id, "repairs", 1, message)
    _log(fix_id, message if message.endswith(".") else f"{message}. No action is needed.", "repairs")


# What `torch.compiler.assume_constant_result` sets. Dynamo then calls it once, while it traces. Tracing into it would
# break the graph at the log call and recompile whenever the count changed.
_repaired._dynamo_marked_constant = True  # type: ignore[attr-defined]


def _count(fix_id: str | None, kind: Kind, times: int, message: str, finding: dict[str, Any] | None = None) -> None:
    _counts[fix_id] = _counts.get(fix_id, 0) + times
    _kinds.setdefault(fix_id, set()).add(kind)
    if job_report is not None:
        job_report.note(fix_id, kind, times, message, finding)


def _log(fix_id: str | None, message: str, topic: str | None, *, is_routine: bool = True) -> None:
    if topic is not None:
        if (fix_id, topic) in _logged:
            return
        _logged.add((fix_id, topic))
    import logging  # A third of our import time, and a healthy run logs nothing.

    # WARNING is the level that Python shows by default. Unlike `warnings.warn`, no filter can make this raise.
    is_shown = job.is_among_first_to_say(f"{fix_id}/{topic or message}", is_routine=is_routine)
    logging.getLogger("safe_modules").log(
        logging.WARNING if is_shown else logging.INFO, "%s", labelled(fix_id, message)
    )


def labelled(fix_id: str | None, message: str, *, with_line: bool = True) -> str:
    """`explain` reads this form back from logs."""
    where = ", ".join(filter(None, [f"rank {job.place().rank or 0}", users_line() if with_line else ""]))
    return f"safe_modules: [{fix_id}] {where}: {message}" if fix_id else f"safe_modules: {where}: {message}"


def users_line(frame: Any = None) -> str:
    """The innermost line on the stack that is not a library's. A device's backward thread has none."""
    frame = frame or sys._getframe()
    while frame is not None:
        if is_users(file := frame.f_code.co_filename):
            return f"{os.path.basename(file)}:{frame.f_lineno}"
        frame = frame.f_back
    return ""


def is_users(file: str) -> bool:
    not_theirs = ("<", os.path.dirname(os.__file__) + os.sep, os.path.dirname(os.path.dirname(__file__)) + os.sep)
    return not file.startswith(not_theirs) and f"-packages{os.sep}" not in file


def refresh_report(*, trains: bool = False) -> None:
    """After anything that may have changed the fixes' states or this process's rank, or shows that it trains."""
    if job_report is not None:
        job_report.trains |= trains
        job_report.refresh()


def count(fix_id: str) -> int:
    return _counts.get(fix_id, 0)


def fired() -> frozenset[str]:
    return frozenset(fix_id for fix_id, times in _counts.copy().items() if fix_id and times > 0)


def gap(fix_id: str) -> str:
    return _gaps.get(fix_id, "")


def kinds_made(fix_id: str) -> set[Kind]:
    return _kinds.get(fix_id, set())


def listing(names: Iterable[str], limit: int = 20) -> str:
    names = list(names)
    return ", ".join(names[:limit]) + (f" and {len(names) - limit} more" if len(names) > limit else "")


def spell_ranks(ranks: Iterable[int], limit: int = 8) -> str:
    """Such as "ranks 0-3, 7"."""
    ordered = sorted(set(ranks))
    runs = [[rank for _, rank in run] for _, run in itertools.groupby(enumerate(ordered), lambda at: at[1] - at[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:limit]]
    rest = f" and {sum(map(len, runs[limit:]))} more" if len(runs) > limit else ""
    return f"rank{'s' * (len(ordered) > 1)} {', '.join(spans)}{rest}"


def deliberate(error: Error) -> Error:
    """Mark an error as meant for the user. The engine takes any other that a local fix raises for our own trouble."""
    vars(error)["_safe_modules_deliberate"] = True
    return error


def is_deliberate(error: BaseException) -> bool:
    return getattr(error, "_safe_modules_deliberate", False)


class _NoWayBack:
    def __enter__(self) -> None:
        return None

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is not None:
            deliberate(error)


def no_way_back() -> contextlib.AbstractContextManager[None]:
    """Around a change that cannot be left half made, or work done in the library's place. Its errors are the job's."""
    return contextlib.nullcontext() if is_being_traced() else _NoWayBack()


def is_imported(module: str) -> bool:
    """For code that may be traced. A look into `sys.modules` there would make it recompile after every import."""
    return module in sys.modules


is_imported._dynamo_marked_constant = True  # type: ignore[attr-defined]


def is_being_traced() -> bool:
    """Dynamo cannot resume after a graph break inside a `try`, or inside a context manager of ours."""
    return "torch._dynamo" in sys.modules and sys.modules["torch"].compiler.is_dynamo_compiling()
