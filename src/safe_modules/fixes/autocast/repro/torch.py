import contextlib

import torch
import torch._dynamo  # Each rank would import it anew.
from torch import nn

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor


def _last_loss(device: str, around_the_loop: bool) -> float:
    torch.manual_seed(0)
    model, x = nn.Linear(8, 8).to(device), random_tensor(16, 8, seed=0, device=device)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    with torch.autocast(device, torch.bfloat16) if around_the_loop else contextlib.nullcontext():
        for _ in range(10):
            with torch.autocast(device, torch.bfloat16):
                loss = (model(x).float() - x).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    return loss.item()


def autocast_stale_weights(device: str) -> Outcome:
    """A loop inside one autocast region trains as it does with a region for each forward."""
    got, expected = (on_ranks(_last_loss, 1, device, around_the_loop)[0] for around_the_loop in (True, False))
    return Outcome(got == expected, f"the last loss is {got:.3f}, and with a region for each forward {expected:.3f}")
