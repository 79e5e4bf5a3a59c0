"""Under FSDP1, an overflow in one shard makes a plain `GradScaler` skip the step on all ranks, as one process does."""

import torch
from torch import Tensor

from safe_modules.repro import Outcome
from safe_modules.repro._fsdp1 import loss_of, outputs_of, shard, two_layers
from safe_modules.repro._ranks import on_ranks


def overflowing(device: str, at_step: int) -> torch.nn.Module:
    """Only its first layer's gradient overflows, and only at that step."""
    model, steps = two_layers(device), iter(range(1000))

    def overflow(module: object, inputs: object, output: Tensor) -> None:
        if output.requires_grad and next(steps) == at_step:
            output.register_hook(lambda gradient: gradient * torch.inf)

    model[0].register_forward_hook(overflow)
    return model


def _train(device: str) -> tuple[float, Tensor]:
    model, scaler = shard(overflowing(device, at_step=1)), torch.amp.GradScaler(device, init_scale=1024)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for step in range(4):
        optimizer.zero_grad()
        scaler.scale(loss_of(model, step, device)).backward()
        scaler.step(optimizer)
        scaler.update()
    return scaler.get_scale(), outputs_of(model, device)


def check(device: str) -> Outcome:
    ((scale, expected),), ((first, got), (second, _)) = (on_ranks(_train, size, device) for size in (1, 2))
    gap = float((got - expected).abs().max())
    figure = f"scales {first:g} and {second:g}, in one process {scale:g}; outputs differ by {gap:.1e}"
    return Outcome(first == second == scale and gap < 1e-5, figure)
