"""A detector whose embedding only batches with objects use, under DDP and in one process."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.repro import Outcome, fault_named
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.testing import RankFailure

# For each step, each micro-batch and each of two ranks: whether the batch has objects.
Schedule = Sequence[Sequence[tuple[bool, bool]]]


class Detector(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.backbone, self.denoising, self.head = nn.Linear(6, 6), nn.Embedding(1, 6), nn.Linear(6, 1)

    def forward(self, images: Tensor, has_objects: bool) -> Tensor:
        features = self.backbone(images).tanh()
        return self.head(features + self.denoising.weight if has_objects else features).square().mean()


def _train(device: str, schedule: Schedule, options: dict[str, Any] | None) -> Tensor:
    torch.manual_seed(0)
    model: Any = Detector().to(device)
    model = model if options is None else nn.parallel.DistributedDataParallel(model, **options)
    shares = [0, 1] if options is None else [dist.get_rank()]
    for step, micro_batches in enumerate(schedule):
        model.zero_grad()
        for number, objects in enumerate(micro_batches, 1):
            accumulating = options is not None and number < len(micro_batches)
            with model.no_sync() if accumulating else contextlib.nullcontext():
                for share in shares:
                    images = random_tensor(4, 6, seed=100 * step + 10 * number + share, device=device)
                    (model(images, objects[share]) / len(shares)).backward()
        for parameter in model.parameters():
            if parameter.grad is not None:  # With weight decay, so that zeros differ from None.
                parameter.data -= 0.1 * (parameter.grad + parameter.data)
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def compare(device: str, schedule: Schedule, options: dict[str, Any], known_error: str) -> Outcome:
    expected = on_ranks(_train, 1, device, schedule, None)[0]
    try:
        gap = max(float((got - expected).abs().max()) for got in on_ranks(_train, 2, device, schedule, options))
    except RankFailure as failure:
        return fault_named(known_error, failure)
    return Outcome(gap < 1e-5, f"weights differ from one process by {gap:.1e}")
