"""Two ranks with a seed each together see every example, under the seedable sampler."""

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from accelerate.utils import set_seed

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._ranks import on_ranks

EXAMPLES = 40


def epochs(device: str, device_specific: bool) -> list[list[int]]:
    accelerator = Accelerator(cpu=device == "cpu", dataloader_config=DataLoaderConfiguration(use_seedable_sampler=True))
    set_seed(7, device_specific=device_specific)
    loader = prepared(accelerator, range(EXAMPLES), shuffle=True)
    return [torch.cat(list(loader)).tolist() for _ in range(2)]


def check(device: str) -> Outcome:
    missed = max(EXAMPLES - len({*a, *b}) for a, b in zip(*on_ranks(epochs, 2, device, True), strict=True))
    return Outcome(not missed, f"an epoch misses {missed} of {EXAMPLES} examples")
