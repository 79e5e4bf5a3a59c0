"""A small model trained by a real ZeRO-3 engine, and by one plain process."""

from __future__ import annotations

import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import deepspeed
import torch
import torch._inductor.compile_fx  # `deepspeed.initialize` would import it anew on every rank.
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from safe_modules.fixes._repro import Outcome, fault_named
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.testing import RankFailure

STEPS, WORLD_SIZE, WIDTH = 3, 2, 6
CONFIG = {
    "train_micro_batch_size_per_gpu": 2,
    "gradient_clipping": 0.0,
    "zero_allow_untested_optimizer": True,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 10_000},
}


class Job(NamedTuple):
    trains: tuple[str, ...] = ("weight", "bias")
    batch_shape: tuple[int, ...] = (2, 3)
    reentrant: bool | None = None
    """How to checkpoint activations, if at all."""
    autocast: bool = False
    norm: bool = False
    linear: Callable[[int, int], nn.Module] = nn.Linear


class Net(nn.Module):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        norm = nn.LayerNorm(9) if job.norm else nn.Identity()
        self.block = nn.Sequential(job.linear(WIDTH, 9), norm, nn.Tanh(), job.linear(9, WIDTH), nn.Tanh())
        self.head = job.linear(WIDTH, 4)

    def forward(self, x: Tensor) -> Tensor:
        with torch.autocast(x.device.type, torch.bfloat16, enabled=self.job.autocast):
            if self.job.reentrant is None:
                hidden = self.block(x)
            else:
                hidden = checkpoint(self.block, x.requires_grad_(), use_reentrant=self.job.reentrant)
            return self.head(hidden).float().square().mean()


def start_deepspeed() -> None:
    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # Plain gloo needs no compiler.
    gc.freeze()  # DeepSpeed collects often, and would walk all the imported libraries each time.
    deepspeed.init_distributed(dist.get_backend())


def _select(model: nn.Module, job: Job) -> list[Any]:
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(name.endswith(job.trains))
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def _batch(job: Job, step: int, rank: int, device: str) -> Tensor:
    return random_tensor(*job.batch_shape, WIDTH, seed=step * WORLD_SIZE + rank, device=device)


def train_plain(device: str, job: Job) -> Tensor:
    """How far each trained value moves in one process, with `nn.Linear`, on all the ranks' batches."""
    model = Net(job._replace(linear=nn.Linear, reentrant=None)).to(device)
    for seed, parameter in enumerate(model.parameters()):
        parameter.data.copy_(random_tensor(*parameter.shape, seed=seed) / 3)
    trained = _select(model, job)
    before = nn.utils.parameters_to_vector(trained)
    optimizer = torch.optim.SGD(trained, lr=0.1)
    for step in range(STEPS):
        optimizer.zero_grad()
        for rank in range(WORLD_SIZE):
            (model(_batch(job, step, rank, device)) / WORLD_SIZE).backward()
        optimizer.step()
    return (nn.utils.parameters_to_vector(trained) - before).detach().cpu()


def train_zero3(device: str, job: Job) -> Tensor:
    """The same, on one rank of a ZeRO-3 engine."""
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        model = Net(job)
    for seed, parameter in enumerate(model.parameters()):
        with deepspeed.zero.GatheredParameters(parameter, modifier_rank=0):
            parameter.data.copy_(random_tensor(*parameter.shape, seed=seed) / 3)
    trained = _select(model, job)
    engine = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(trained, lr=0.1), config=CONFIG)[0]

    def values() -> Tensor:
        return torch.cat([deepspeed.utils.safe_get_full_fp32_param(p).flatten() for p in trained]).cpu()

    before = values()
    for step in range(STEPS):
        engine.backward(engine(_batch(job, step, dist.get_rank(), device)))
        engine.step()
    return values() - before


def relative_error(job: Job, device: str) -> float:
    expected = on_ranks(train_plain, 1, device, job)[0]
    return max(
        float((got - expected).norm() / expected.norm()) for got in on_ranks(train_zero3, WORLD_SIZE, device, job)
    )


def compare(job: Job, device: str, known_error: str) -> Outcome:
    try:
        error = relative_error(job, device)
    except RankFailure as failure:
        return fault_named(known_error, failure)
    return Outcome(error < 1e-4, f"updates differ from one process by {error:.1e}")
