from __future__ import annotations

import copy
import pickle

import torch
from accelerate import Accelerator
from torch import nn

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import random_tensor


def output_cast(device: str) -> Outcome:
    """Inside the caller's autocast region a prepared model returns what the unprepared one does; elsewhere, float32."""
    plain = nn.Linear(8, 4).to(device)
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    prepared = accelerator.prepare(copy.deepcopy(plain))
    x = random_tensor(2, 8, seed=0, device=device)
    with torch.autocast(device, torch.bfloat16):
        expected, inside = plain(x), prepared(x)
    with accelerator.autocast():
        in_accelerates = prepared(x)
    outside = prepared(x)
    same = inside.dtype == expected.dtype and torch.equal(inside, expected)
    protected = outside.dtype == in_accelerates.dtype == torch.float32
    figure = f"{inside.dtype} inside autocast (unprepared: {expected.dtype}), {outside.dtype} outside"
    return Outcome(same and protected, figure.replace("torch.", ""))


def pickled_autocast(device: str) -> Outcome:
    """A prepared model that is pickled, loaded and prepared again computes as the original does, or is not pickled."""
    accelerator = Accelerator(cpu=device == "cpu", mixed_precision="bf16")
    model, x = accelerator.prepare(nn.Linear(8, 8)), random_tensor(4, 8, seed=0, device=device)
    try:
        copy = accelerator.prepare(pickle.loads(pickle.dumps(model)))
    except pickle.PicklingError as error:
        if "unwrap_model" not in str(error):
            raise
        return Outcome(True, "pickling is refused, with the cure named")
    gap = float((copy(x) - model(x)).detach().abs().max())
    return Outcome(gap == 0, f"the copy's outputs differ by {gap:.1e}")
