"""A DDP job that hangs, because rank 0 alone averages its loss for the log. Ten seconds later it is told why.

SAFE_MODULES_STOP_ON_FAULT=1 torchrun --nproc-per-node 4 examples/hang.py

Without that variable the job gets the same message, and then waits for its time-out of half an hour.
"""

import torch
import torch.distributed as dist
from torch import nn

import safe_modules

if __name__ == "__main__":
    safe_modules.patch_all()
    dist.init_process_group("gloo")
    for_logs = dist.new_group()
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for step in range(1, 101):
        loss = model(torch.randn(4, 8)).square().mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step % 5 == 0 and dist.get_rank() == 0:
            dist.all_reduce(loss.detach(), group=for_logs)
            print(f"step {step}: loss {loss.item() / dist.get_world_size():.3f}")
    dist.destroy_process_group()
