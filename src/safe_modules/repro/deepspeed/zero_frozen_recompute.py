"""A partly frozen model trains under ZeRO-3 and non-reentrant checkpointing as it does in one process."""

from safe_modules.repro import Outcome
from safe_modules.repro._zero import Job, compare


def check(device: str) -> Outcome:
    job = Job(trains=("block.0.weight", "head.weight"), reentrant=False, norm=True)
    return compare(job, device, known_error="CheckpointError")
