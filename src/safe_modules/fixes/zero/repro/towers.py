"""The model with branches, trained by a real ZeRO engine and by one plain process."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.fixes._repro import Ground, Outcome
from safe_modules.fixes._repro.branching import Towers
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes.zero.repro.jobs import start_deepspeed

OFFLOAD = {"offload_optimizer": {"device": "cpu"}}


class TowersJob(NamedTuple):
    zero: Mapping[str, Any]
    routes: Sequence[Sequence[str]]
    """For each micro-batch and rank, the letters of the towers to run."""
    accumulation: int = 1
    config: Mapping[str, Any] = {}


def train_plain(device: str, job: TowersJob) -> Tensor:
    model = Towers().to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # To which no gradient and a zero one are the same.
    for batch, routes in enumerate(job.routes):
        (torch.stack([model(batch, *share) for share in enumerate(routes)]).mean() / job.accumulation).backward()
        if (batch + 1) % job.accumulation == 0:
            optimizer.step()
            optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def initialize(model: nn.Module, job: TowersJob) -> Any:
    start_deepspeed()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": job.accumulation,
        "gradient_clipping": 0.0,
        "zero_allow_untested_optimizer": True,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": {"reduce_bucket_size": 10_000, "stage3_param_persistence_threshold": 0, **job.zero},
        **job.config,
    }
    return deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)[0]


def run(engine: Any, job: TowersJob) -> Tensor:
    for batch, routes in enumerate(job.routes):
        engine.backward(engine(batch, dist.get_rank(), routes[dist.get_rank()]))
        engine.step()
    return gathered_weights(engine.module)


def gathered_weights(model: nn.Module) -> Tensor:
    weights = []
    for parameter in model.parameters():
        with deepspeed.zero.GatheredParameters(parameter):
            weights.append(parameter.detach().flatten().to("cpu", torch.float32, copy=True))
    return torch.cat(weights)


def train_zero(device: str, job: TowersJob) -> Tensor:
    return run(initialize(Towers(), job), job)


def compare_towers(device: str, *jobs: TowersJob) -> Outcome:
    gaps = []
    for job in jobs:
        expected = on_ranks(train_plain, 1, device, job)[0]
        gaps += [float((got - expected).abs().max()) for got in on_ranks(train_zero, len(job.routes[0]), device, job)]
    return Outcome(all(gap < 1e-6 for gap in gaps), f"weights differ from one process by {max(gaps):.1e}")


ZERO_2 = Ground("ZeRO-2", lambda device: compare_towers(device, TowersJob({"stage": 2}, [("abc", "abc")] * 2)))
