"""A fused query/key/value layer under ColwiseParallel gives one process's output, or is named in a warning."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import parallel

from safe_modules.repro import Outcome
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks, random_tensor


class Attention(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv_proj, self.o_proj = nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (part.unflatten(-1, (-1, 4)).transpose(1, 2) for part in self.qkv_proj(x).chunk(3, -1))
        return self.o_proj(F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))


@torch.no_grad()
def _run(device: str) -> tuple[float, bool]:
    torch.manual_seed(0)
    model, x, warnings = Attention().to(device), random_tensor(2, 5, 16, seed=0, device=device), Warnings()
    expected = model(x)
    plan = {"qkv_proj": parallel.ColwiseParallel(), "o_proj": parallel.RowwiseParallel()}
    parallel.parallelize_module(model, init_device_mesh(device, (dist.get_world_size(),)), plan)
    return float((model(x) - expected).abs().max()), "qkv_proj" in warnings.text


def check(device: str) -> Outcome:
    gap, is_named = on_ranks(_run, 2, device)[0]
    return Outcome(gap < 1e-4 or is_named, f"off by {gap:.1e} from one process; named in a warning: {is_named}")
