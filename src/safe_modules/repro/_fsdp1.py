"""Two layers, one for each of two FSDP1 ranks' shards."""

from __future__ import annotations

from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel

from safe_modules.repro._ranks import random_tensor


def two_layers(device: str) -> nn.Sequential:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), nn.Tanh(), nn.Linear(8, 8)).to(device)


def shard(model: nn.Module, **options: Any) -> Any:
    """Leaves the model whole where there is one process."""
    if dist.get_world_size() == 1:
        return model
    return FullyShardedDataParallel(model, device_id=next(model.parameters()).device, **options)


def loss_of(model: nn.Module, step: int, device: str) -> Tensor:
    x = random_tensor(12, 8, seed=step, device=device).chunk(dist.get_world_size())[dist.get_rank()]
    return (model(x) - x).square().mean()


def outputs_of(model: nn.Module, device: str) -> Tensor:
    """They stand for the weights, which no rank has whole."""
    with torch.no_grad():
        return model(torch.eye(8, device=device)).float().cpu()
