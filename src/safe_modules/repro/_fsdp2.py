"""The model with branches, trained under FSDP2 and by one plain process."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._tp import whole


class Job(NamedTuple):
    routes: Sequence[Sequence[str]]
    """For each micro-batch and rank, the letters of the towers to run."""
    accumulation: int = 1
    bf16: bool = False
    units: tuple[str, ...] = ()
    """The modules that are sharded apart from the root."""
    replicas: int = 1


def shard(device: str, job: Job) -> Any:
    model = Towers().to(device)
    mesh = init_device_mesh(device, (dist.get_world_size(),))
    if job.replicas > 1:
        mesh = init_device_mesh(device, (job.replicas, mesh.size() // job.replicas), mesh_dim_names=("copy", "shard"))
    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32) if job.bf16 else MixedPrecisionPolicy()
    for name in (*job.units, ""):
        fully_shard(model.get_submodule(name), mesh=mesh, mp_policy=policy)
    return model


def train(device: str, job: Job, sharded: bool) -> Tensor:
    """How far each weight moves."""
    model: Any = shard(device, job) if sharded else Towers().to(device)
    before = torch.cat([whole(each).flatten() for each in model.parameters()])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, weight_decay=0.1)  # So that zeros differ from None.
    for batch, routes in enumerate(job.routes):
        is_last = (batch + 1) % job.accumulation == 0
        if sharded:
            model.set_requires_gradient_sync(is_last)
        shares = [dist.get_rank()] if sharded else range(len(routes))
        torch.stack([model(batch, share, routes[share]) for share in shares]).mean().backward()
        if is_last:
            optimizer.step()
            optimizer.zero_grad()
    return torch.cat([whole(each).flatten() for each in model.parameters()]) - before


def compare(device: str, job: Job) -> Outcome:
    expected = on_ranks(train, 1, device, job, False)[0]
    error = float((on_ranks(train, len(job.routes[0]), device, job, True)[0] - expected).norm() / expected.norm())
    return Outcome(error < (2e-2 if job.bf16 else 1e-5), f"updates differ from one process by {error:.1e}")
