"""Attention with one key head on two ranks computes what one process does."""

import functools

from safe_modules.repro import Outcome
from safe_modules.repro._tp import compare
from safe_modules.repro._tp_torch import run_block


def check(device: str) -> Outcome:
    return compare(functools.partial(run_block, kv_heads=1), device, "is invalid for input of size")
