"""A small DDP job with one silent mistake: it saves its optimizer's state, and forgets to load it.

safe-modules check -- torchrun --nproc-per-node 2 examples/faulty_job.py
"""

import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    features = torch.randn(64, 8)
    data = TensorDataset(features, features[:, :3].argmax(1))
    loader = DataLoader(data, batch_size=8, sampler=DistributedSampler(data))
    model = nn.parallel.DistributedDataParallel(nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3)))
    optimizer, first_epoch = torch.optim.AdamW(model.parameters(), lr=0.01), 0
    if os.path.exists("last.pt"):
        saved = torch.load("last.pt")
        model.load_state_dict(saved["model"])
        first_epoch = saved["epoch"]

    for epoch in range(first_epoch, 3):
        loader.sampler.set_epoch(epoch)
        for inputs, labels in loader:
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
            optimizer.zero_grad()
        if dist.get_rank() == 0:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "epoch": epoch + 1}
            torch.save(state, "last.pt")
    dist.barrier()
    dist.destroy_process_group()
