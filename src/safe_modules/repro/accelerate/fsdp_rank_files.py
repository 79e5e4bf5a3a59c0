"""FSDP1 resumes exactly from the per-rank files that `use_dcp=False` writes."""

import inspect

from accelerate.utils import save_fsdp_model

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._fsdp import Job, loss_gap


@fault_if_raises("Weights only load failed")
def check(device: str) -> Outcome:
    if "use_dcp" not in inspect.signature(save_fsdp_model).parameters:
        return Outcome(True, "this accelerate has no use_dcp")
    gap = loss_gap(Job(1, use_dcp=False), device)
    return Outcome(gap == 0, f"loss after resuming is off by {gap:.2g}")
