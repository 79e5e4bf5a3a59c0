from __future__ import annotations

import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import deepspeed
import torch
import torch.distributed as dist
from deepspeed.ops.op_builder import AsyncIOBuilder
from torch import Tensor, nn

from safe_modules.fixes._repro import CannotRun, Outcome, fault_if_raises
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor
from safe_modules.fixes.zero.repro.jobs import start_deepspeed
from safe_modules.fixes.zero.repro.towers import gathered_weights

WIDTH = 1024  # A rank's share of a weight must reach 1 MiB, or it never goes to disk.
CPU, NVME = {"device": "cpu"}, {"device": "nvme"}
ALL_ON_DISK = {**NVME, "max_in_cpu": 0, "buffer_size": WIDTH**2, "buffer_count": 8}


class Job(NamedTuple):
    zero: Mapping[str, Any]
    routes: Sequence[str] = ("012",) * 4
    """For each step, the blocks that run."""
    frozen: str = ""
    config: Mapping[str, Any] = {}


class Blocks(nn.Module):
    def __init__(self, job: Job, seed: int = 0) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.head = nn.Linear(WIDTH, 2)
        for number in job.frozen:
            self.blocks[int(number)].requires_grad_(False)

    def forward(self, step: int, rank: int, route: str, device: str) -> Tensor:
        x = random_tensor(4, WIDTH, seed=10 * step + rank, device=device).to(self.head.bias.dtype)
        for number in route:
            x = x + self.blocks[int(number)](x).tanh()
        return self.head(x).square().mean()


def load_async_io(device: str) -> None:
    """Before any rank starts, since its first use compiles it, for minutes."""
    release = tuple(int(part) for part in deepspeed.__version__.split("+")[0].split(".")[:3] if part.isdigit())
    if device == "cpu" and release < (0, 19, 4):
        raise CannotRun("this DeepSpeed needs a GPU for NVMe offload")
    os.environ["PATH"] = os.pathsep.join([os.path.dirname(sys.executable), os.environ["PATH"]])  # For ninja.
    if not AsyncIOBuilder().is_compatible():
        raise CannotRun("NVMe offload needs libaio's headers and a C++ compiler")
    AsyncIOBuilder().load(verbose=False)


def _adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=1e-4, eps=1e-4)


def train_plain(device: str, job: Job) -> tuple[Tensor, Tensor]:
    """The weights before and after."""
    model = Blocks(job).to(device)
    start, optimizer = gathered_weights(model), _adam(model)
    for step, route in enumerate(job.routes):
        for parameter in optimizer.param_groups[0]["params"]:
            parameter.grad = torch.zeros_like(parameter)  # ZeRO steps a skipped layer with a gradient of zero.
        torch.stack([model(step, rank, route, device) for rank in range(2)]).mean().backward()
        optimizer.step()
    return start, gathered_weights(model)


def initialize(job: Job, folder: str | Path, seed: int = 0) -> Any:
    start_deepspeed()
    zero = {"stage": 3, "sub_group_size": 500_000, "reduce_bucket_size": 2_000_000, **job.zero}
    disk = {"nvme_path": tempfile.mkdtemp(dir=folder, prefix="disk")}
    zero |= {name: {**section, **disk} for name, section in job.zero.items() if name.startswith("offload")}
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_clipping": 0.0,
        "zero_force_ds_cpu_optimizer": False,
        "zero_optimization": zero,
        **job.config,
    }
    model = Blocks(job, seed)  # Partitioned by `initialize`, so that it starts from the oracle's weights on any device.
    return deepspeed.initialize(model=model, optimizer=_adam(model), config=config)[0]


def run(device: str, engine: Any, job: Job, steps: range) -> Tensor:
    for step in steps:
        engine.backward(engine(step, dist.get_rank(), job.routes[step], device))
        engine.step()
    return gathered_weights(engine.module)


def train(device: str, job: Job, folder: str | Path, first: int = 0, last: int | None = None) -> Tensor:
    """A run that starts late resumes, from other initial weights, and one that stops early saves."""
    engine = initialize(job, folder, seed=first)
    if first:
        engine.load_checkpoint(f"{folder}/checkpoint")
    weights = run(device, engine, job, range(first, len(job.routes) if last is None else last))
    if last is not None:
        engine.save_checkpoint(f"{folder}/checkpoint")
    return weights


def compare(device: str, job: Job, stop: int = 0) -> Outcome:
    load_async_io(device)
    start, expected = on_ranks(train_plain, 1, device, job)[0]
    with tempfile.TemporaryDirectory() as folder:
        if stop:
            on_ranks(train, 2, device, job, folder, 0, stop)
        results = on_ranks(train, 2, device, job, folder, stop)
    error = max(float((got - expected).norm() / (expected - start).norm()) for got in results)
    return Outcome(error < 1e-3, f"the total update differs from one unbroken process by {error:.2%}")


def _train(device: str, folder: str) -> Outcome:
    job = Job({"offload_optimizer": {**NVME, "buffer_count": 3}})
    try:
        engine = initialize(job, folder)
    except ValueError as error:
        return Outcome("buffer_count" in str(error) and "4" in str(error), "initialize names the key and the value")
    try:
        run(device, engine, job, range(2))
    except AssertionError as error:
        return Outcome("buffer_count" in str(error), f"step {engine.global_steps + 1} stops with {error!r}")
    return Outcome(True, "three buffers are enough")


def nvme_buffers(device: str) -> Outcome:
    """Too few buffers for Adam stop the job with the key to change."""
    load_async_io(device)
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(_train, 2, device, folder)[0]


def nvme_optimizer_resume(device: str) -> Outcome:
    """A run with its optimizer on NVMe resumes exactly."""
    return compare(device, Job({"offload_optimizer": NVME}), stop=2)


@fault_if_raises("'NoneType' object has no attribute 'data'")
def nvme_parameter_resume(device: str) -> Outcome:
    """A run with its parameters on NVMe resumes exactly."""
    return compare(device, Job({"offload_optimizer": CPU, "offload_param": ALL_ON_DISK}), stop=2)


def _save(device: str, folder: str) -> None:
    job = Job({"offload_optimizer": NVME})
    engine = initialize(job, folder)
    for step in range(2):
        run(device, engine, job, range(step, step + 1))
        engine.save_checkpoint(folder, "reused")
    engine.save_checkpoint(folder, "new")


@fault_if_raises("FileExistsError")
def nvme_save_twice(device: str) -> Outcome:
    """The second save under one tag holds the second step's swap files."""
    load_async_io(device)
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(_save, 2, device, folder)
        reused, new = (
            [path.read_bytes() for path in sorted(Path(folder, tag).rglob("*.swp"))] for tag in ("reused", "new")
        )
    return Outcome(bool(new) and reused == new, f"{len(reused)} swap files, equal to a new tag's: {reused == new}")


def nvme_stand_in(device: str) -> Outcome:
    """A frozen weight on NVMe is in the checkpoint, and comes back from it."""
    load_async_io(device)
    job = Job({"offload_optimizer": CPU, "offload_param": {**ALL_ON_DISK, "max_in_cpu": 10_000}}, ["012"], frozen="012")
    with tempfile.TemporaryDirectory() as folder:
        saved = on_ranks(train, 2, device, job, folder, 0, 1)[0]
        loaded = on_ranks(train, 2, device, job, folder, 1)[0]
    share = float(saved.ne(loaded).float().mean())
    return Outcome(share == 0, f"{share:.0%} of the weights are not the saved ones")


def nvme_skipped_layer(device: str) -> Outcome:
    """With parameters on NVMe, steps that skip blocks equal one process."""
    routes = ("012", "02", "02", "012", "01", "012")
    return compare(device, Job({"offload_optimizer": CPU, "offload_param": ALL_ON_DISK}, routes))
