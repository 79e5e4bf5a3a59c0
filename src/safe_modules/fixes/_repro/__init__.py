"""What the repros of all subjects share.

A repro is a function `(device) -> Outcome`, named after its fault, in `fixes/<subject>/repro/<library>.py`. It compares
a run with an independent oracle, and its docstring says what is expected. It reports a fault only for the reason that
the record states; any other error propagates.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable
from typing import NamedTuple

from safe_modules.testing import RankFailure


class Outcome(NamedTuple):
    right: bool
    figure: str


class CannotRun(Exception):
    """This machine, or this release, lacks what the repro needs."""


Check = Callable[[str], Outcome]


class Ground(NamedTuple):
    """A healthy job. Where the unpatched library cannot train it rightly, a repro that builds on it shows nothing."""

    strategy: str
    check: Check

    mended_by: tuple[str, ...] = ()
    """Fixes that it needs on some releases. They are on for the repro too, unpatched and patched."""


def stands_on(ground: Ground) -> Callable[[Check], Check]:
    def decorate(check: Check) -> Check:
        vars(check)["ground"] = ground
        return check

    return decorate


def fault_named(known_error: str | None, failure: RankFailure) -> Outcome:
    """A rank's error with these words in it is the fault. Any other is raised. `a|b` is for releases that differ."""
    for words in known_error.split("|") if known_error else ():
        if any(words in message for message in failure.errors.values()):
            return Outcome(False, f'raises "{words}"')
    raise failure


def fault_if_raises(known_error: str) -> Callable[[Check], Check]:
    def decorate(check: Check) -> Check:
        @functools.wraps(check)
        def checked(device: str) -> Outcome:
            try:
                return check(device)
            except RankFailure as failure:
                return fault_named(known_error, failure)

        return checked

    return decorate


class Warnings(logging.Handler):
    """Ours, and those of the libraries' loggers that are named."""

    def __init__(self, *loggers: str) -> None:
        super().__init__(logging.WARNING)
        self.text = ""
        for name in ("safe_modules", *loggers):
            logging.getLogger(name).addHandler(self)

    def emit(self, record: logging.LogRecord) -> None:
        self.text += record.getMessage() + "\n"
