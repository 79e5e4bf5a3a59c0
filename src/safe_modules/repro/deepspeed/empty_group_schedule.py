"""With an empty optimizer group, each other group follows its own schedule under ZeRO-3, as it does in one process."""

from collections.abc import Callable
from typing import Any

import deepspeed
import torch
from torch import nn

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.repro._zero import CONFIG, start_deepspeed


def _one_for_each_group(optimizer: torch.optim.Optimizer) -> Any:
    return torch.optim.lr_scheduler.LambdaLR(optimizer, [lambda n: 0.9**n, lambda n: 0.0, lambda n: 0.5**n])


def rates(device: str, stage: int | None, schedule: Callable[..., Any] = _one_for_each_group) -> list[list[float]]:
    """Those of the two groups that have a parameter, after each step."""
    model = nn.Linear(4, 4).to(device)
    groups: Any = [{"params": [model.weight], "lr": 0.1}, {"params": [], "lr": 0.2}, {"params": [model.bias]}]
    optimizer, seen = torch.optim.SGD(groups, lr=0.3, momentum=0.9), []
    scheduler = schedule(optimizer)
    if stage is not None:
        start_deepspeed()
        config = CONFIG | {"zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000}}
        engine = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]
    for step in range(4):
        if stage is None:
            optimizer.step()
            scheduler.step()
        else:
            engine.backward(engine(random_tensor(2, 4, seed=step, device=device)).sum())
            engine.step()
        seen.append([optimizer.param_groups[0]["lr"], optimizer.param_groups[-1]["lr"]])
    return seen


@fault_if_raises("zip() argument 2 is longer")
def check(device: str) -> Outcome:
    got, expected = on_ranks(rates, 2, device, 3)[0], on_ranks(rates, 1, device, None)[0]
    return Outcome(got == expected, f"the same rates as in one process: {got == expected}")
