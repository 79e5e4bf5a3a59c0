"""A small FSDP job under accelerate, unbroken and resumed in fresh processes."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch._dynamo  # Each rank would import these two anew.
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin, utils
from torch import nn

from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.testing import enable_cpu_fsdp

utils.extract_model_from_parallel(nn.Identity())  # Its first call imports DeepSpeed, which each rank would repeat.

STOP, END = 10, 14


class Job(NamedTuple):
    version: int
    state_dict_type: str = "SHARDED_STATE_DICT"
    use_dcp: bool = True
    optimizer: Callable[..., torch.optim.Optimizer] = torch.optim.AdamW


def _train(device: str, job: Job, folder: str, resume: bool) -> list[float]:
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=job.version,
        state_dict_type=job.state_dict_type,
        auto_wrap_policy="size_based_wrap",
        min_num_params=100,
        use_orig_params=True if job.version == 1 else None,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 15), nn.Tanh(), nn.Linear(15, 3))
    model, optimizer = accelerator.prepare(model, job.optimizer(model.parameters(), lr=0.02))
    if resume and job.use_dcp:
        accelerator.load_state(folder)
    elif resume:
        utils.load_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
        utils.load_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=False)
    losses = []
    for step in range(STOP if resume else 0, END):
        if step == STOP and not resume and job.use_dcp:
            accelerator.save_state(folder)
        elif step == STOP and not resume:
            utils.save_fsdp_model(plugin, accelerator, model, folder, use_dcp=False)
            utils.save_fsdp_optimizer(plugin, accelerator, optimizer, model, folder, use_dcp=False)
        x = random_tensor(32, 12, seed=2 * step + dist.get_rank(), device=device)
        loss = (model(x) - x[:, :3]).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[STOP - END :]


def loss_gap(job: Job, device: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        unbroken = on_ranks(_train, 2, device, job, folder, False)[0]
        resumed = on_ranks(_train, 2, device, job, folder, True)[0]
    return max(abs(a - b) for a, b in zip(unbroken, resumed, strict=True))
