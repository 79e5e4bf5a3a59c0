"""One small model under each strategy, and ways to hear what the watchers say of it."""

import importlib
import json
import logging
import os
import threading
import time

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import RowwiseParallel, parallelize_module
from torch.distributed.tensor.placement_types import Replicate

from safe_modules._runtime.store import timeout_of
from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.fixes.ddp.gloo import SCATTER_OP
from safe_modules.fixes.watch import _samples, _stalls
from safe_modules.testing import RankFailure
from scenarios import GLOO_ALWAYS_SUMS, patched

TICK, LONG, LATE = 0.05, 1.5, 6


def hurry(stalls=True):
    """The watchers' own periods, cut so that a test takes seconds. tests/cpu/watch runs with the real ones."""
    _stalls.tick_for = lambda timeout: TICK
    if stalls:
        _stalls._LONG_SECONDS, _stalls._SHARE_IF_LATE = LONG, LATE / timeout_of(dist.group.WORLD).total_seconds()


def let_the_watchers_catch_up():
    """Every rank's samples are on the board when all have left the barrier, and are compared within a few ticks."""
    while _samples.offered and any(each.name == "safe-modules" for each in threading.enumerate()):
        time.sleep(TICK)
    dist.barrier()
    time.sleep(12 * TICK)


class Model(nn.Module):
    def __init__(self, seed=0):
        super().__init__()
        torch.manual_seed(seed)
        self.stem, self.image, self.audio, self.head = (nn.Linear(8, 8) for _ in range(4))

    def forward(self, x, towers=("image", "audio")):
        hidden = self.stem(x)
        for name in towers:
            hidden = getattr(self, name)(hidden.tanh())
        return (self.head(hidden) - x.to(hidden.dtype)).square().mean()


class Job:
    def __init__(self, device, strategy="ddp", net=None, make_optimizer=torch.optim.SGD, lr=0.01, **options):
        self.device, self.strategy, self.rank = device, strategy, dist.get_rank()
        self.net = self.model = (net or Model()).to(device)
        size, is_hybrid = dist.get_world_size(), strategy.startswith("hsdp")
        if is_hybrid:
            mesh = init_device_mesh(device, (2, size // 2), mesh_dim_names=("copy", "shard"))
        if strategy == "ddp":
            self.model = nn.parallel.DistributedDataParallel(self.net, **options)
        elif strategy in ("fsdp1", "hsdp1"):
            options |= {"sharding_strategy": ShardingStrategy.HYBRID_SHARD, "device_mesh": mesh} if is_hybrid else {}
            self.model = FullyShardedDataParallel(
                self.net,
                auto_wrap_policy=ModuleWrapPolicy([nn.Linear]),
                device_id=torch.empty(0, device=device).device,
                **{"use_orig_params": True} | options,
            )
        elif strategy in ("fsdp2", "hsdp2"):
            mesh = mesh if is_hybrid else init_device_mesh(device, (size,))
            for unit in (*self.net.children(), self.net):
                fully_shard(unit, mesh=mesh, **options)
        elif strategy == "tp":  # A row-wise layer's bias is replicated.
            plan = {"head": RowwiseParallel(input_layouts=Replicate())}
            parallelize_module(self.net, init_device_mesh(device, (size,)), plan)
        self.optimizer = make_optimizer(self.model.parameters(), lr=lr, foreach=False)
        if strategy.startswith("zero"):
            zero = importlib.import_module("safe_modules.fixes.zero.repro.jobs")
            zero.start_deepspeed()
            config = zero.CONFIG | {
                "zero_optimization": zero.CONFIG["zero_optimization"] | {"stage": int(strategy[-1])}
            }
            self.model = zero.deepspeed.initialize(model=self.net, optimizer=self.optimizer, config=config | options)[0]

    def batch(self, step):
        return random_tensor(4, 8, seed=100 * step + self.rank * (self.strategy != "tp"), device=self.device)

    def backward(self, loss):
        self.model.backward(loss) if self.strategy.startswith("zero") else loss.backward()

    def update(self):
        if self.strategy.startswith("zero"):
            self.model.step()
        else:
            self.optimizer.step()
            self.optimizer.zero_grad()

    def step(self, step, *args, x=None):
        loss = self.model(self.batch(step) if x is None else x, *args)
        self.backward(loss)
        self.update()
        return loss.item()

    def steps(self, first, last):
        for step in range(first, last + 1):
            self.step(step)

    def values_of(self, name):
        parameter = self.net.get_parameter(name).data
        return parameter.to_local() if isinstance(parameter, DTensor) else parameter


class _Writer(logging.Handler):
    def __init__(self, folder, ends_the_rank):
        super().__init__(logging.WARNING)
        self.folder, self.ends_the_rank = folder, ends_the_rank

    def emit(self, record):
        with open(self.folder / "said", "a") as file:
            print(json.dumps({"text": record.getMessage(), **getattr(record, "finding", {})}), file=file)
        if self.ends_the_rank and hasattr(record, "finding"):
            time.sleep(10 * TICK)  # For a second message to show itself.
            os._exit(1)


def _listen(device, program, folder, is_faulty, *args):
    logging.getLogger("safe_modules").addHandler(_Writer(folder, is_faulty))
    hurry()
    result = program(device, *args)
    if is_faulty:
        time.sleep(30)
    let_the_watchers_catch_up()
    return result


def _said(folder):
    path = folder / "said"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def finding_of(program, size, device, folder, *args):
    """The one thing that the watchers say of a faulty program. The rank that says it then exits, and ends the job."""
    failure = None
    try:
        patched(_listen, size, device, program, folder, True, *args)
    except RankFailure as error:
        failure = error
    if "NCCL would hang" in str(failure):
        pytest.skip("the back end that stands in for NCCL raises here, where NCCL hangs")
    findings = [each for each in _said(folder) if "id" in each]
    assert len(findings) == 1, (_said(folder), str(failure))
    return findings[0]


def wait_for_findings(folder, count):
    deadline = time.monotonic() + 10
    while sum("id" in each for each in _said(folder)) < count and time.monotonic() < deadline:
        time.sleep(TICK)
    let_the_watchers_catch_up()


def all_that_is_said(program, size, device, folder, *args):
    patched(_listen, size, device, program, folder, False, *args)
    return _said(folder)


def quietly(program, size, device, folder, *args):
    results = patched(_listen, size, device, program, folder, False, *args)
    assert not [each for each in _said(folder) if not (GLOO_ALWAYS_SUMS and SCATTER_OP.id in each["text"])]
    return results
