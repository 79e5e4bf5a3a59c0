from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.fixes._repro import Outcome, Warnings, fault_named
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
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


def ddp_unused_parameters(device: str) -> Outcome:
    """DDP equals one process when all, one or none of the ranks skip an embedding."""
    schedule = [[(True, True)], [(False, False)], [(True, False)], [(False, True)], [(True, True)]]
    return compare(device, schedule, {}, known_error="Expected to have finished reduction")


def ddp_static_graph_no_sync(device: str) -> Outcome:
    """DDP with a static graph equals one process when it accumulates gradients from its first step on."""
    return compare(device, [[(True, True)] * 3] * 3, {"static_graph": True}, known_error="expect_autograd_hooks_")


def _train_through_the_inner_module(device: str) -> tuple[Tensor, bool]:
    model, warnings = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device)), Warnings()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.module(random_tensor(2, 4, seed=dist.get_rank(), device=device)).sum().backward()
    optimizer.step()
    return model.module.weight.detach().cpu(), ".module" in warnings.text


def ddp_inner_forward(device: str) -> Outcome:
    """When the loss comes from `model.module`, DDP's ranks stay equal, or a warning says why they do not."""
    (first, is_told), (second, _) = on_ranks(_train_through_the_inner_module, 2, device)
    return Outcome(first.equal(second) or is_told, f"ranks equal: {first.equal(second)}, warned: {is_told}")


def _train_unfrozen(device: str) -> tuple[Tensor, bool]:
    layer, warnings = nn.Linear(4, 4).to(device), Warnings()
    layer.weight.requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(layer)
    layer.weight.requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(random_tensor(2, 4, seed=dist.get_rank(), device=device)).sum().backward()
    optimizer.step()
    return layer.weight.detach().cpu(), "weight" in warnings.text


def ddp_unfrozen_parameter(device: str) -> Outcome:
    """A parameter that is unfrozen after DDP wrapped the model stays equal on all ranks, or is named in a warning."""
    (first, is_named), (second, _) = on_ranks(_train_unfrozen, 2, device)
    return Outcome(first.equal(second) or is_named, f"ranks equal: {first.equal(second)}, named: {is_named}")


def _wrong_elements(device: str) -> int:
    group, wrong = dist.new_group(backend="gloo"), 0
    first, second = (random_tensor(4, 3, seed=rank, device=device) for rank in range(2))
    for is_sum in (False, True):
        matrix = (second if dist.get_rank() else first).clone()
        expected = torch.cat([(first + second if is_sum else first)[:, :1], matrix[:, 1:]], dim=1)
        dist.all_reduce(matrix[:, 0], group=group) if is_sum else dist.broadcast(matrix[:, 0], 0, group=group)
        wrong += int(matrix.ne(expected).sum())
    return wrong


def gloo_strided(device: str) -> Outcome:
    """Collectives on one column of a matrix change that column, and nothing else."""
    wrong = sum(on_ranks(_wrong_elements, 2, device))
    return Outcome(not wrong, f"{wrong} of 48 elements are wrong")


def _means(device: str) -> list[float]:
    group, mean = dist.new_group(backend="gloo"), torch.zeros(2, device=device)
    dist.reduce_scatter_tensor(mean, torch.arange(4.0, device=device) + 2 * dist.get_rank(), dist.ReduceOp.AVG, group)
    return mean.tolist()


def gloo_reduce_scatter_op(device: str) -> Outcome:
    """A reduce-scatter with `ReduceOp.AVG`, which FSDP2 makes, gives each rank its chunk of the mean."""
    first, second = on_ranks(_means, 2, device)
    return Outcome(first + second == [1, 2, 3, 4], f"the mean of 0 to 3 and 2 to 5 is {first + second}")
