"""With parameters on NVMe, steps that skip blocks equal one process."""

from safe_modules.repro import Outcome
from safe_modules.repro._nvme import ALL_ON_DISK, CPU, Job, compare


def check(device: str) -> Outcome:
    routes = ("012", "02", "02", "012", "01", "012")
    return compare(device, Job({"offload_optimizer": CPU, "offload_param": ALL_ON_DISK}, routes))
