"""Training steps in which the host never has to wait for the device. They need only torch, and DeepSpeed for ZeRO."""

import gc
import warnings
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard

from safe_modules.fixes._repro import relay
from safe_modules.fixes._repro.ranks import random_tensor, whole

WIDTH, STEPS = 256, 6
_CYCLES = 200_000_000  # About a tenth of a second, which is many times what the host needs for a step.


class Job(NamedTuple):
    strategy: str
    branches: bool = False
    """In every other step, the ranks run different layers of each block."""


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(2))

    def forward(self, x, chosen):
        for index in chosen:
            x = x + self.layers[index](x).tanh()
        return x


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.stem, self.blocks = nn.Linear(WIDTH, WIDTH), nn.ModuleList(Block() for _ in range(3))

    def forward(self, x, chosen):
        x = self.stem(x)
        for block in self.blocks:
            x = block(x, chosen)
        return x.square().mean()


def _chosen(job, step, rank):
    return (rank,) if job.branches and step % 2 else (0, 1)


def _batches(device, rank):
    """All on the device beforehand: a copy from the host would wait for it."""
    return [random_tensor(8, WIDTH, seed=10 * step + rank, device=device) for step in range(STEPS)]


class Training:
    def __init__(self, device, job):
        self.job, self.batches, self.engine = job, _batches(device, dist.get_rank()), None
        self.model = model = Model().to(device)
        if job.strategy.startswith("zero"):
            from safe_modules.fixes.zero.repro.towers import TowersJob, initialize

            zero = {"stage": int(job.strategy[-1]), "overlap_comm": True, "reduce_bucket_size": 2 * WIDTH**2}
            self.model = self.engine = initialize(model, TowersJob(zero, []))
        elif job.strategy == "ddp":
            self.model = nn.parallel.DistributedDataParallel(model, bucket_cap_mb=0.5)
        elif job.strategy == "fsdp1":
            self.model = FullyShardedDataParallel(model, device_id=self.batches[0].device, use_orig_params=True)
        else:
            mesh = init_device_mesh(device, (dist.get_world_size(),))
            for unit in (*model.blocks, model):
                fully_shard(unit, mesh=mesh)
        self.optimizer = self.engine or torch.optim.SGD(self.model.parameters(), lr=0.1)

    def step(self, number, between=lambda: None):
        loss = self.model(self.batches[number], _chosen(self.job, number, dist.get_rank()))
        between()
        self.engine.backward(loss) if self.engine else loss.backward()
        between()
        self.optimizer.step()
        self.optimizer.zero_grad()

    def weights(self):
        if self.engine:
            from safe_modules.fixes.zero.repro.towers import gathered_weights

            return gathered_weights(self.engine.module)
        return torch.cat([whole(each).flatten() for each in self.model.parameters()])


def in_one_process(device, job):
    model, batches = Model().to(device), [_batches(device, rank) for rank in range(2)]
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(STEPS):
        torch.stack([model(batches[rank][step], _chosen(job, step, rank)) for rank in range(2)]).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()


def with_a_slow_stream(device, job):
    """Returns the weights, and in how many steps the host left the optimizer's work behind it, not yet begun.

    Memory that the host has freed by then is handed out again, so another stream that does not wait overwrites it.
    """
    training, steps_ahead, delays = Training(device, job), 0, []

    def hold_the_stream():
        if device == "cuda":
            torch.cuda._sleep(_CYCLES)
            delays.append(torch.cuda.current_stream().record_event())

    for step in range(STEPS):
        training.step(step, hold_the_stream)
        steps_ahead += bool(delays) and not delays[-1].query()
    return training.weights(), steps_ahead


def peak_memory(device, job):
    training, memory = Training(device, job), torch.get_device_module(device)
    gc.collect()
    if device == "cuda":
        memory.reset_peak_memory_stats()
    for step in range(STEPS):
        training.step(step)
    return memory.max_memory_allocated() if device == "cuda" else None


def waits(device, job):
    """Where the host waits for the device in a late step, and in the same step with one `.item()` added."""
    training = Training(device, job)
    for step in range(STEPS - 2):
        training.step(step)
    return _waits_in(device, training.step, STEPS - 2), _waits_in(device, _step_and_read, training)


def _step_and_read(training):
    training.step(STEPS - 1)
    training.batches[0].sum().item()


def _waits_in(device, function, argument):
    set_mode = torch.cuda.set_sync_debug_mode if device == "cuda" else lambda mode: None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        set_mode("warn")
        function(argument)
        set_mode("default")
    found = (each for each in caught if "called a synchronizing CUDA operation" in str(each.message))
    # The relay takes every collective through the host, which NCCL does not.
    return [f"{each.filename}:{each.lineno}" for each in found if each.filename != relay.__file__]
