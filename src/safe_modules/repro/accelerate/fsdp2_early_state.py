"""Adagrad under FSDP2 saves, and resumes with the losses of an unbroken run."""

import functools

import torch

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._fsdp import Job, loss_gap

ADAGRAD = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1)


@fault_if_raises("KeyError")
def check(device: str) -> Outcome:
    gap = loss_gap(Job(version=2, optimizer=ADAGRAD), device)
    return Outcome(gap == 0, f"the resumed loss is off by {gap:.1e}")
