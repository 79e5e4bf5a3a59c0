"""A foreach step of sharded projections together with an unsharded norm gives the weights of one process."""

import functools

import torch

from safe_modules.repro import Outcome
from safe_modules.repro._tp import compare
from safe_modules.repro._tp_torch import run_block

SGD = functools.partial(torch.optim.SGD, lr=0.01, momentum=0.9, foreach=True)  # A GPU's default.


def check(device: str) -> Outcome:
    return compare(functools.partial(run_block, optimizer=SGD), device, "mixed torch.Tensor and DTensor")
