"""Fresh processes that load a sharded checkpoint repeat the losses of a run that never stopped."""

from safe_modules.repro import Outcome
from safe_modules.repro._fsdp import Job, loss_gap


def check(device: str) -> Outcome:
    first, second = (loss_gap(Job(version), device) for version in (1, 2))
    figure = f"loss after resuming is off by {first:.2g} with FSDP1, {second:.2g} with FSDP2"
    return Outcome(first == second == 0, figure)
