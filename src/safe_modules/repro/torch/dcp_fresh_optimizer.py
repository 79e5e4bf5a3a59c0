"""`dcp.load` into a new optimizer's `state_dict()` resumes the run exactly."""

from safe_modules.repro import Outcome
from safe_modules.repro._dcp import Job, weight_gap


def check(device: str) -> Outcome:
    gap = weight_gap(Job(by_name=False), device)
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
