"""Inside the caller's autocast region a prepared model returns what the unprepared one does; elsewhere, float32."""

from __future__ import annotations

import copy

import torch
from accelerate import Accelerator
from torch import nn

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import random_tensor


def check(device: str) -> Outcome:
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
