"""Under FSDP1, torch's `clip_grad_norm_` takes the whole gradient's norm, or a warning names the method that does."""

import math

from torch import nn

from safe_modules.repro import Outcome
from safe_modules.repro._fsdp1 import loss_of, shard, two_layers
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks


def _norm(device: str) -> tuple[float, bool]:
    model, warnings = shard(two_layers(device)), Warnings()
    loss_of(model, 0, device).backward()
    return float(nn.utils.clip_grad_norm_(model.parameters(), 0.1)), "clip_grad_norm_" in warnings.text


def check(device: str) -> Outcome:
    (expected, _), (got, is_told) = (on_ranks(_norm, world_size, device)[0] for world_size in (1, 2))
    figure = f"the norm is {got:.3f}, and in one process {expected:.3f}; warned: {is_told}"
    return Outcome(math.isclose(got, expected, rel_tol=1e-5) or is_told, figure)
