"""One transformer block in plain torch, trained for a step with `parallelize_module` and whole."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from safe_modules.repro._ranks import random_tensor
from safe_modules.repro._tp import gradients, whole

WIDTH = 12


class Attention(nn.Module):
    def __init__(self, heads: int, kv_heads: int, head_norms: bool) -> None:
        super().__init__()
        self.head_dim = 8
        self.q_proj = nn.Linear(WIDTH, heads * self.head_dim)
        self.k_proj = nn.Linear(WIDTH, kv_heads * self.head_dim)
        self.v_proj = nn.Linear(WIDTH, kv_heads * self.head_dim)
        self.o_proj = nn.Linear(heads * self.head_dim, WIDTH)
        self.q_norm = nn.RMSNorm(self.head_dim) if head_norms else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        shape = (*x.shape[:-1], -1, self.head_dim)
        q, k, v = (project(x).view(shape).transpose(1, 2) for project in (self.q_proj, self.k_proj, self.v_proj))
        attended = F.scaled_dot_product_attention(self.q_norm(q), k, v, is_causal=True, enable_gqa=True)
        return self.o_proj(attended.transpose(1, 2).flatten(2))


def run_block(
    device: str,
    sharded: bool,
    kv_heads: int = 2,
    mlp_width: int = 10,
    head_norms: bool = False,
    clip: bool = False,
    optimizer: Callable[..., torch.optim.Optimizer] | None = None,
) -> dict[str, Tensor]:
    torch.manual_seed(0)
    layers = nn.LayerNorm(WIDTH), Attention(4, kv_heads, head_norms), nn.Linear(WIDTH, mlp_width)
    block = nn.Sequential(*layers, nn.Tanh(), nn.Linear(mlp_width, WIDTH)).to(device)
    if sharded:
        plan: dict[str, parallel.ParallelStyle] = {name: parallel.ColwiseParallel() for name in ("1.[qkv]_proj", "2")}
        plan |= {name: parallel.RowwiseParallel() for name in ("1.o_proj", "4")}
        parallel.parallelize_module(block, init_device_mesh(device, (dist.get_world_size(),)), plan)
    output = block(random_tensor(2, 5, WIDTH, seed=0, device=device))
    output.square().sum().backward()
    if clip:
        nn.utils.clip_grad_norm_(block.parameters(), 0.5)
    seen = {"the output": output.detach().cpu().clone(), **gradients(block)}
    if optimizer is not None:
        stepper = optimizer(block.parameters())
        stepper.step()
        stepper.step()
        seen |= {name: whole(parameter) for name, parameter in block.named_parameters()}
    return seen
