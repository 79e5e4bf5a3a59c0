"""A run with its optimizer on NVMe resumes exactly."""

from safe_modules.repro import Outcome
from safe_modules.repro._nvme import NVME, Job, compare


def check(device: str) -> Outcome:
    return compare(device, Job({"offload_optimizer": NVME}), stop=2)
