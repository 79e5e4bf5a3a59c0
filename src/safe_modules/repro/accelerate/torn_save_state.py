"""After a kill in the second save to a folder, weights and optimizer load from the same step."""

import tempfile

import torch
import torch._dynamo  # Each rank would import it anew.
from accelerate import Accelerator

from safe_modules.repro import Outcome
from safe_modules.repro._accident import die, run_until_killed
from safe_modules.repro._ranks import on_ranks


def _job(device: str, folder: str, is_restart: bool) -> tuple[int, int]:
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


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_job, 1, device, folder, False)
        weights, moments = on_ranks(_job, 1, device, folder, True)[0]
    return Outcome(weights == moments, f"loads the weights of step {weights} and the optimizer of step {moments}")
