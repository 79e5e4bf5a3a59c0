"""All four micro-batches of a step count, under ZeRO-2 with an offloaded optimizer."""

from safe_modules.repro import Outcome
from safe_modules.repro._towers import OFFLOAD, Job, compare


def check(device: str) -> Outcome:
    return compare(device, Job({"stage": 2, **OFFLOAD}, [("abc", "abc")] * 4, accumulation=4))
