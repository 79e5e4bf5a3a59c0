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

from safe_modules.fixes._repro import Outcome, fault_if_raises
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor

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


def optimizer_dummy_step(device: str) -> Outcome:
    """A save before the first step changes nothing."""
    gap = weight_gap(Job(stop=0), device)
    return Outcome(gap == 0, f"the run that saves ends {gap:.2g} from one that does not")


def _train_with_two_optimizers(device: str, job: Job) -> Tensor:
    model, optimizer = build(device, job)
    for step in range(END):
        if step == job.stop:
            model[1].requires_grad_(job.second_layer != "frozen")
            state = get_optimizer_state_dict(model, optimizer)
            optimizer = job.optimizer(model.parameters())
            set_optimizer_state_dict(model, optimizer, state)
            model[1].requires_grad_()
        take_step(device, job, model, optimizer, step)
    return torch.cat([parameter.full_tensor().detach().flatten() for parameter in model.parameters()]).cpu()


def _gap(job: Job, device: str) -> float:
    unbroken, restored = (on_ranks(function, 2, device, job)[0] for function in (train, _train_with_two_optimizers))
    return float((restored - unbroken).abs().max())


@fault_if_raises("Missing optimizer state for parameter|KeyError: '1.weight'")
def set_optimizer_state(device: str) -> Outcome:
    """Optimizer state survives `get_optimizer_state_dict` and `set_optimizer_state_dict`, idle parameters and all."""
    frozen, idle = (_gap(Job(second_layer=kind), device) for kind in ("frozen", "idle"))
    return Outcome(frozen == idle == 0, f"weights are off by {frozen:.2g} with a frozen layer, {idle:.2g} with an idle")


def dcp_fresh_optimizer(device: str) -> Outcome:
    """`dcp.load` into a new optimizer's `state_dict()` resumes the run exactly."""
    gap = weight_gap(Job(by_name=False), device)
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
