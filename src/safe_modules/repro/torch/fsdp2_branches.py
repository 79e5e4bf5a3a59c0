"""FSDP2 equals one process when ranks run different layers of one unit, and a layer that none runs stays as it is."""

from safe_modules.repro import Outcome
from safe_modules.repro._fsdp2 import Job, compare


def check(device: str) -> Outcome:
    return compare(device, Job([("a", "a"), ("a", "b"), ("b", "b"), ("b", "a")]))
