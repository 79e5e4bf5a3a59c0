"""A tower that a step skips is not updated."""

from safe_modules.repro import Outcome
from safe_modules.repro._towers import OFFLOAD, Job, compare


def check(device: str) -> Outcome:
    routes = [("ab", "ab"), ("a", "a"), ("b", "b")]
    return compare(device, Job({"stage": 3}, routes), Job({"stage": 2, **OFFLOAD}, routes))
