"""The last, short accumulation window has the mean gradient of its batches, or a warning says that it has not."""

import torch
from accelerate import Accelerator

from safe_modules.repro import Outcome
from safe_modules.repro._loaders import prepared
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks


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


def check(device: str) -> Outcome:
    gradient, warnings = on_ranks(last_gradient, 1, device, 5)[0]
    is_named = "last accumulation window" in warnings
    return Outcome(gradient == 1 or is_named, f"the last gradient is {gradient:g} times the mean; warned: {is_named}")
