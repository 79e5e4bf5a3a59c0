"""Internal. One small program per fix, named after its fault, that `doctor`, the tests and the diff check run.

Each has `check(device) -> Outcome`, which compares a run with an independent oracle. It reports a fault only
for the reason that the record states; any other error propagates.
"""

from typing import NamedTuple


class Outcome(NamedTuple):
    right: bool
    figure: str
