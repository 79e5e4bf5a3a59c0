"""Tells the user what a watcher has found, and ends the job if they have asked for that."""

from __future__ import annotations

import contextlib
import os
import sys
from typing import Any, NamedTuple, NoReturn

from safe_modules._runtime import job
from safe_modules._runtime.events import Reporter


class Finding(NamedTuple):
    message: str
    fields: dict[str, Any]
    is_proven: bool = True


class FaultFound(RuntimeError):
    """What torchrun's error file shows."""


def announce(watcher: Reporter, finding: Finding) -> str | None:
    """Returns the cause, if the job is to end."""
    line = watcher.report_finding(finding.message, {"proven": finding.is_proven, **finding.fields})
    return line if finding.is_proven and job.is_on(job.STOP_VARIABLE) else None


def end_process(cause: str) -> NoReturn:
    """The training thread may be deep in a collective, where no exception would reach it."""
    try:
        from torch.distributed.elastic.multiprocessing.errors.handlers import get_error_handler

        try:
            raise FaultFound(cause)
        except FaultFound as error:
            get_error_handler().record_exception(error)
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(OSError, ValueError):
                stream.flush()
    finally:
        os._exit(1)
