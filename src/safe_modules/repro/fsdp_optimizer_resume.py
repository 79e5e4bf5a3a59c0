"""Fresh processes that load a sharded checkpoint repeat the losses of a run that never stopped."""

from __future__ import annotations

import tempfile

import torch
import torch._dynamo  # Each rank would import these two anew.
import torch.distributed as dist
import torch.distributed.checkpoint.state_dict
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from accelerate.utils import extract_model_from_parallel
from torch import nn

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.testing import enable_cpu_fsdp

STOP, END = 10, 14


def _train(device: str, version: int, folder: str, resume: bool) -> list[float]:
    if device == "cpu":
        enable_cpu_fsdp()
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=version,
        state_dict_type="SHARDED_STATE_DICT",
        auto_wrap_policy="size_based_wrap",
        min_num_params=100,
        use_orig_params=True if version == 1 else None,
    )
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(12, 15), nn.Tanh(), nn.Linear(15, 3))
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters(), lr=0.02))
    if resume:
        accelerator.load_state(folder)
    losses = []
    for step in range(STOP if resume else 0, END):
        if step == STOP and not resume:
            accelerator.save_state(folder)
        x = random_tensor(32, 12, seed=2 * step + dist.get_rank(), device=device)
        loss = (model(x) - x[:, :3]).square().mean()
        accelerator.backward(loss)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses[STOP - END :]


def check(device: str) -> Outcome:
    extract_model_from_parallel(nn.Identity())  # Its first call imports DeepSpeed, which each rank would repeat.
    gaps = {}
    for version in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            unbroken = on_ranks(_train, 2, device, version, folder, False)[0]
            resumed = on_ranks(_train, 2, device, version, folder, True)[0]
        gaps[version] = max(abs(a - b) for a, b in zip(unbroken, resumed, strict=True))
    figure = f"loss after resuming is off by {gaps[1]:.2g} with FSDP1, {gaps[2]:.2g} with FSDP2"
    return Outcome(not any(gaps.values()), figure)
