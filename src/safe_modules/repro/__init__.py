"""Internal. One small program per fix, named after its fault, that `doctor`, the tests and the diff check run.

Each has `check(device) -> Outcome`, which compares a run with an independent oracle. It reports a fault only
for the reason that the record states; any other error propagates.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from safe_modules.testing import RankFailure


class Outcome(NamedTuple):
    right: bool
    figure: str


class CannotRun(Exception):
    """This machine, or this release, lacks what the repro needs."""


Check = Callable[[str], Outcome]


def fault_named(known_error: str | None, failure: RankFailure) -> Outcome:
    """A rank's error with these words in it is the fault. Any other is raised."""
    if known_error is None or not any(known_error in message for message in failure.errors.values()):
        raise failure
    return Outcome(False, f'raises "{known_error}"')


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
