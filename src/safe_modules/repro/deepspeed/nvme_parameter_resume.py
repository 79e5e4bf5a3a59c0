"""A run with its parameters on NVMe resumes exactly."""

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._nvme import ALL_ON_DISK, CPU, Job, compare


@fault_if_raises("'NoneType' object has no attribute 'data'")
def check(device: str) -> Outcome:
    return compare(device, Job({"offload_optimizer": CPU, "offload_param": ALL_ON_DISK}), stop=2)
