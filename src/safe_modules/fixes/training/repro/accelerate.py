from typing import Any

import torch
from accelerate import Accelerator

from safe_modules.fixes._repro import Outcome, Warnings
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes.data.repro.accelerate import prepared


def last_gradient(device: str, batches: int) -> tuple[float, str]:
    """The true one is 1."""
    accelerator = Accelerator(cpu=device == "cpu", gradient_accumulation_steps=4)
    warnings, model = Warnings("accelerate"), torch.nn.Linear(1, 1)
    optimizer = accelerator.prepare(torch.optim.SGD(model.to(accelerator.device).parameters()))
    for batch in prepared(accelerator, torch.ones(2 * batches, 1)):
        with accelerator.accumulate(model):
            accelerator.backward(model(batch).mean())
            gradient = optimizer.param_groups[0]["params"][0].grad.item()
            optimizer.zero_grad()
    return gradient, warnings.text


def short_accumulation(device: str) -> Outcome:
    """The last, short accumulation window has the mean gradient of its batches, or a warning says that it has not."""
    gradient, warnings = on_ranks(last_gradient, 1, device, 5)[0]
    is_named = "last accumulation window" in warnings
    return Outcome(gradient == 1 or is_named, f"the last gradient is {gradient:g} times the mean; warned: {is_named}")


def rates(device: str, options: dict[str, Any]) -> list[float]:
    accelerator, seen = Accelerator(cpu=device == "cpu", **options), []
    optimizer = torch.optim.SGD(torch.nn.Linear(2, 2).parameters(), lr=1.0)
    _, scheduler = accelerator.prepare(optimizer, torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, "min", 0.5, 1))
    for loss in (3.0, 2.0, 2.0, 1.0, 1.0, 1.0):
        scheduler.step(loss)
        seen.append(optimizer.param_groups[0]["lr"])
    return seen


def plateau_steps(device: str) -> Outcome:
    """A prepared `ReduceLROnPlateau` gives the rates on two ranks that it gives on one."""
    expected, got = (on_ranks(rates, world_size, device, {})[0] for world_size in (1, 2))
    return Outcome(got == expected, f"the last rate is {got[-1]:g}, and in one process {expected[-1]:g}")
