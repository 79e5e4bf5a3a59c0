"""`_check_job.py LAYERS STEPS` fine-tunes the first layers of SmolLM2-135M under DDP, and saves and resumes."""

import os
import sys

import torch
import torch.distributed as dist
from transformers import AutoModelForCausalLM

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"

if __name__ == "__main__":
    layers, steps = map(int, sys.argv[1:])
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_pretrained(NAME, num_hidden_layers=layers).float().train()
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer, first = torch.optim.AdamW(model.parameters(), lr=1e-5), 0
    if os.path.exists("last.pt"):
        weights, state, first = torch.load("last.pt")
        model.load_state_dict(weights)
        optimizer.load_state_dict(state)
    for step in range(first, steps):
        tokens = torch.randint(40_000, (2, 128), generator=torch.Generator().manual_seed(2 * step + dist.get_rank()))
        model(tokens, labels=tokens).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if step == 3 and dist.get_rank() == 0:
            torch.save((model.state_dict(), optimizer.state_dict(), step + 1), "last.pt")
    dist.barrier()
    dist.destroy_process_group()
