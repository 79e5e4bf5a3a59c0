"""A parameter that is unfrozen after DDP wrapped the model stays equal on all ranks, or is named in a warning."""

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.repro import Outcome
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks, random_tensor


def _train(device: str) -> tuple[Tensor, bool]:
    layer, warnings = nn.Linear(4, 4).to(device), Warnings()
    layer.weight.requires_grad_(False)
    model = nn.parallel.DistributedDataParallel(layer)
    layer.weight.requires_grad_()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model(random_tensor(2, 4, seed=dist.get_rank(), device=device)).sum().backward()
    optimizer.step()
    return layer.weight.detach().cpu(), "weight" in warnings.text


def check(device: str) -> Outcome:
    (first, is_named), (second, _) = on_ranks(_train, 2, device)
    return Outcome(first.equal(second) or is_named, f"ranks equal: {first.equal(second)}, named: {is_named}")
