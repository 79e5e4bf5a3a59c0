"""Ranks that run different towers under ZeRO-2 end on the weights of one process."""

from safe_modules.repro import Outcome
from safe_modules.repro._towers import Job, compare


def check(device: str) -> Outcome:
    return compare(device, Job({"stage": 2}, [("a", "a"), ("a", "b"), ("b", "b"), ("b", "a")]))
