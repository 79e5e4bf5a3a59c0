"""A job that is restarted twice goes on from the last state that it saved."""

import os
import tempfile

import torch
import torch._dynamo  # Each rank would import it anew.
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks


def _job(device: str, folder: str, steps: int) -> int:
    project = ProjectConfiguration(folder, automatic_checkpoint_naming=True, total_limit=2)
    accelerator = Accelerator(cpu=device == "cpu", project_config=project)
    counter = torch.nn.Linear(1, 1)
    counter.bias.data.zero_()
    accelerator.prepare(counter)
    if os.listdir(folder):
        accelerator.load_state()
    start = int(counter.bias.item())
    for _ in range(steps):
        counter.bias.data += 1
        accelerator.save_state()
    return start


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        starts = [on_ranks(_job, 1, device, folder, steps)[0] for steps in (5, 2, 0)]
    return Outcome(starts == [0, 5, 7], f"after 7 steps, a restart goes on from step {starts[-1]}")
