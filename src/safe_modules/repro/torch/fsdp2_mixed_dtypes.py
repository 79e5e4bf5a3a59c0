"""With bf16 weights and float32 reduction, a layer that only a step's last micro-batch uses is trained."""

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._fsdp2 import Job, compare


@fault_if_raises("expects uniform gradient dtype")
def check(device: str) -> Outcome:
    return compare(device, Job([("a", "a"), ("ab", "ab")] * 2, accumulation=2, bf16=True))
