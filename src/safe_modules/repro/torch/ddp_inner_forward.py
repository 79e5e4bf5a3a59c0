"""When the loss comes from `model.module`, DDP's ranks stay equal, or a warning says why they do not."""

import torch
import torch._dynamo  # Each rank would import it anew.
import torch.distributed as dist
from torch import Tensor, nn

from safe_modules.repro import Outcome
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks, random_tensor


def _train(device: str) -> tuple[Tensor, bool]:
    model, warnings = nn.parallel.DistributedDataParallel(nn.Linear(4, 4).to(device)), Warnings()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    model.module(random_tensor(2, 4, seed=dist.get_rank(), device=device)).sum().backward()
    optimizer.step()
    return model.module.weight.detach().cpu(), ".module" in warnings.text


def check(device: str) -> Outcome:
    (first, is_told), (second, _) = on_ranks(_train, 2, device)
    return Outcome(first.equal(second) or is_told, f"ranks equal: {first.equal(second)}, warned: {is_told}")
