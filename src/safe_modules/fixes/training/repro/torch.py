from __future__ import annotations

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.nn.functional import mse_loss

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor


def _relative_error(device: str) -> float:
    torch.manual_seed(0)
    rank, model = dist.get_rank(), nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4)).to(device)
    batches, weight = random_tensor(3, 8, 4, seed=0, device=device), model.get_parameter(f"{rank}.weight")
    (expected,) = torch.autograd.grad(torch.stack([mse_loss(model(x), x) for x in batches]).sum(), weight)
    schedule = ScheduleGPipe(PipelineStage(model[rank], rank, 2, weight.device), 4, mse_loss)
    for x in batches:
        schedule.step(target=x) if rank else schedule.step(x)
    assert weight.grad is not None
    return float((weight.grad - expected).norm() / expected.norm())


def pipeline_accumulation(device: str) -> Outcome:
    """Three calls of a schedule's `step` leave the sum of their batches' gradients."""
    error = max(on_ranks(_relative_error, 2, device))
    return Outcome(error < 1e-5, f"the gradient is off by {error:.1e} of its norm")
