"""A prepared loader with a DistributedSampler shows every example, or a warning says that it does not."""

from typing import Any

import torch
from accelerate import Accelerator
from torch.utils.data import DistributedSampler

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks

EXAMPLES: Any = range(16)


def epoch(device: str, replicas: int) -> tuple[list[int], str]:
    accelerator, warnings = Accelerator(cpu=device == "cpu"), Warnings("accelerate")
    sampler: Any = DistributedSampler(EXAMPLES, replicas, accelerator.process_index % replicas)
    return torch.cat(list(prepared(accelerator, EXAMPLES, sampler=sampler))).tolist(), warnings.text


def check(device: str) -> Outcome:
    (first, warnings), (second, _) = on_ranks(epoch, 2, device, 2)
    missed, is_named = len(EXAMPLES) - len({*first, *second}), "DistributedSampler" in warnings
    return Outcome(not missed or is_named, f"an epoch misses {missed} of 16 examples; warned: {is_named}")
