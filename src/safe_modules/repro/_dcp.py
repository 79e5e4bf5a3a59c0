"""A job in bare torch that saves through DCP, beside the same job with no save."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import Tensor, nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from safe_modules.repro._ranks import on_ranks, random_tensor

END = 6


class Job(NamedTuple):
    stop: int = 3
    by_name: bool = True
    """Whether the state dict is `get_optimizer_state_dict`'s, or the optimizer's own."""
    second_layer: str = "trains"
    """Or it is "idle" until after the save, or "frozen" around it."""
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW
    mesh: tuple[int, ...] = (2,)


def build(device: str, job: Job) -> tuple[Any, torch.optim.Optimizer]:
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(5, 5), nn.Linear(5, 5)).to(device)
    mesh = init_device_mesh(device, job.mesh, mesh_dim_names=("replicate", "shard")[-len(job.mesh) :])
    for layer in model:
        fully_shard(layer, mesh=mesh)
    return model, job.optimizer(model.parameters(), lr=0.05)


def take_step(device: str, job: Job, model: Any, optimizer: torch.optim.Optimizer, step: int) -> None:
    x = random_tensor(4, 5, seed=END * dist.get_rank() + step, device=device)
    is_skipped = {"idle": step <= job.stop, "frozen": step == job.stop}.get(job.second_layer)
    (model[0](x) + (0 if is_skipped else model[1](x))).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()


def _save_or_load(job: Job, model: Any, optimizer: torch.optim.Optimizer, folder: str, load: bool) -> None:
    model[1].requires_grad_(job.second_layer != "frozen")
    optimizer_state = get_optimizer_state_dict(model, optimizer) if job.by_name else optimizer.state_dict()
    state = {"model": model.state_dict(), "optimizer": optimizer_state}
    (dcp.load if load else dcp.save)(state, checkpoint_id=folder)
    if load and job.by_name:
        set_optimizer_state_dict(model, optimizer, state["optimizer"])
    elif load:
        optimizer.load_state_dict(state["optimizer"])
    model[1].requires_grad_()


def train(device: str, job: Job, folder: str | None = None, resume: bool = False) -> Tensor:
    model, optimizer = build(device, job)
    for step in range(job.stop if resume else 0, END):
        if step == job.stop and folder:
            _save_or_load(job, model, optimizer, folder, resume)
        take_step(device, job, model, optimizer, step)
    return torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()]).cpu()


def weight_gap(job: Job, device: str) -> float:
    """How far the run that saves, and the one that resumes, end from one that does neither."""
    ranks = torch.Size(job.mesh).numel()
    with tempfile.TemporaryDirectory() as folder:
        unbroken, *others = (on_ranks(train, ranks, device, job, *args)[0] for args in ([], [folder], [folder, True]))
    return max(float((weights - unbroken).abs().max()) for weights in others)
