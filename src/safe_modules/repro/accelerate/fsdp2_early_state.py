"""After two steps under FSDP2, Adagrad's state dict has the sums of one process."""

import functools

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._ranks import on_ranks, random_tensor
from safe_modules.repro._tp import whole
from safe_modules.testing import enable_cpu_fsdp

ADAGRAD = functools.partial(torch.optim.Adagrad, initial_accumulator_value=0.1)


def _sums(device: str) -> torch.Tensor:
    torch.manual_seed(0)
    model = torch.nn.Linear(5, 7).to(device)
    optimizer = ADAGRAD(model.parameters())
    if dist.get_world_size() > 1:
        if device == "cpu":
            enable_cpu_fsdp()
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(fsdp_version=2))
        model, optimizer = accelerator.prepare(model, optimizer)
    for step in range(2):
        model(random_tensor(3, 5, seed=step, device=device)).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([whole(state["sum"]).flatten() for state in optimizer.state_dict()["state"].values()])


@fault_if_raises("KeyError")
def check(device: str) -> Outcome:
    expected, got = (on_ranks(_sums, ranks, device)[0] for ranks in (1, 2))
    gap = float((got - expected).abs().max())
    return Outcome(gap < 1e-6, f"the sums differ from one process's by {gap:.1e}")
