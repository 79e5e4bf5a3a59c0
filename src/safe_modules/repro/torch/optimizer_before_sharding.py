"""An optimizer that was built before `fully_shard` trains the model, or an error says why it cannot."""

import torch
import torch._dynamo  # Each rank would import it anew.
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks, random_tensor


def _train(device: str) -> Outcome:
    model, x = nn.Linear(4, 4).to(device), random_tensor(2, 4, seed=0, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    fully_shard(model, mesh=init_device_mesh(device, (2,)))
    before = model(x).square().mean()
    before.backward()
    try:
        optimizer.step()
    except RuntimeError as error:
        if "shard" not in str(error):
            raise
        return Outcome(True, "refused at the first step")
    after = model(x).square().mean()
    return Outcome(bool(after < before), f"a step takes the loss from {before:.3f} to {after:.3f}")


def check(device: str) -> Outcome:
    return on_ranks(_train, 2, device)[0]
