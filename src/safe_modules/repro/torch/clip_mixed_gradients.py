"""Clipping sharded projections together with an unsharded norm gives the gradients of one process."""

import functools

from safe_modules.repro import Outcome
from safe_modules.repro._tp import compare
from safe_modules.repro._tp_torch import run_block


def check(device: str) -> Outcome:
    return compare(functools.partial(run_block, clip=True), device, "mixed torch.Tensor and DTensor")
