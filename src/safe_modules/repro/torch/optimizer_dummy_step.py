"""A save before the first step changes nothing."""

from safe_modules.repro import Outcome
from safe_modules.repro._dcp import Job, weight_gap


def check(device: str) -> Outcome:
    gap = weight_gap(Job(stop=0), device)
    return Outcome(gap == 0, f"the run that saves ends {gap:.2g} from one that does not")
