"""Training only the biases under ZeRO-3 moves them as one process does."""

from safe_modules.repro import Outcome
from safe_modules.repro._zero import Job, compare


def check(device: str) -> Outcome:
    return compare(Job(trains=("bias",)), device, known_error="UnboundLocalError")
