"""A loop that is killed while it saves over `last.pt` still has the earlier file."""

import os
import tempfile

import torch

from safe_modules.repro import Outcome
from safe_modules.repro._accident import Fatal, run_until_killed
from safe_modules.repro._ranks import on_ranks


def _save_twice(device: str, path: str) -> None:
    torch.save({"step": torch.tensor(1, device=device)}, path)
    torch.save({"step": torch.tensor(2, device=device), "note": Fatal()}, path)


def _load(device: str, path: str) -> int:
    return int(torch.load(path)["step"])


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        run_until_killed(_save_twice, 1, device, path := os.path.join(folder, "last.pt"))
        if not os.path.getsize(path):
            return Outcome(False, "last.pt is empty")
        (step,) = on_ranks(_load, 1, device, path)
    return Outcome(step == 1, f"last.pt holds step {step}")
