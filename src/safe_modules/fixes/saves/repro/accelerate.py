import os
import tempfile

import torch
import torch._dynamo  # Each rank would import it anew.
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes.saves.repro import die, run_until_killed


def _overwriting_job(device: str, folder: str, is_restart: bool) -> tuple[int, int]:
    accelerator = Accelerator(cpu=device == "cpu")
    layer = torch.nn.Linear(4, 4)
    adam = torch.optim.AdamW(layer.parameters())
    model, optimizer = accelerator.prepare(layer, adam)
    if is_restart:
        accelerator.load_state(folder)
    for step in () if is_restart else (1, 2):
        model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()
        layer.bias.data.fill_(step)
        if step == 2:
            adam.register_state_dict_pre_hook(die)
        accelerator.save_state(folder)
    return int(layer.bias[0].item()), int(adam.state[layer.bias]["step"])


def torn_save_state(device: str) -> Outcome:
    """After a kill in the second save to a folder, weights and optimizer load from the same step."""
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_overwriting_job, 1, device, folder, False)
        weights, moments = on_ranks(_overwriting_job, 1, device, folder, True)[0]
    return Outcome(weights == moments, f"loads the weights of step {weights} and the optimizer of step {moments}")


def _numbered_job(device: str, folder: str, steps: int) -> int:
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


def save_numbering(device: str) -> Outcome:
    """A job that is restarted twice goes on from the last state that it saved."""
    with tempfile.TemporaryDirectory() as folder:
        starts = [on_ranks(_numbered_job, 1, device, folder, steps)[0] for steps in (5, 2, 0)]
    return Outcome(starts == [0, 5, 7], f"after 7 steps, a restart goes on from step {starts[-1]}")
