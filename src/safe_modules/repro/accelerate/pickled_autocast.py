"""A prepared model that is pickled, loaded and prepared again computes what the original does, or is not pickled."""

import pickle

from accelerate import Accelerator
from torch import nn

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import random_tensor


def check(device: str) -> Outcome:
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
