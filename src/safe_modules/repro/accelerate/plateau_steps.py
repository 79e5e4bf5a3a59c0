"""A prepared `ReduceLROnPlateau` gives the rates on two ranks that it gives on one."""

from typing import Any

import torch
from accelerate import Accelerator

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks


def rates(device: str, options: dict[str, Any]) -> list[float]:
    accelerator, seen = Accelerator(cpu=device == "cpu", **options), []
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
    _, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1))
    for loss in (3.0, 2.0, 2.0, 1.0, 1.0, 1.0):
        scheduler.step(loss)
        seen.append(optimizer.param_groups[0]["lr"])
    return seen


def check(device: str) -> Outcome:
    expected, got = (on_ranks(rates, world_size, device, {})[0] for world_size in (1, 2))
    return Outcome(got == expected, f"the last rate is {got[-1]:g}, and in one process {expected[-1]:g}")
