"""DDP equals one process when all, one or none of the ranks skip an embedding."""

from safe_modules.repro import Outcome
from safe_modules.repro._ddp import compare


def check(device: str) -> Outcome:
    schedule = [[(True, True)], [(False, False)], [(True, False)], [(False, True)], [(True, True)]]
    return compare(device, schedule, {}, known_error="Expected to have finished reduction")
