"""A large parameter has arrived when a gather returns, although a small one after it arrives first."""

import deepspeed
import torch
from torch import nn

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._zero import CONFIG, start_deepspeed

TRIES = 10


def _wrong_gathers(device: str) -> int:
    start_deepspeed()
    with deepspeed.zero.Init(config_dict_or_path=CONFIG):
        layer = nn.Linear(1 << 22, 2)
    wrong = 0
    for value in range(1, TRIES + 1):
        vars(layer.weight)["ds_tensor"].fill_(value)
        with deepspeed.zero.GatheredParameters([layer.weight, layer.bias]):
            wrong += not layer.weight[:, -1].eq(value).all()
            torch.distributed.barrier()  # A gather that is still running must not outlive its tensors.
    return wrong


def check(device: str) -> Outcome:
    wrong = sum(on_ranks(_wrong_gathers, 2, device))
    return Outcome(not wrong, f"{wrong} of {2 * TRIES} gathers returned before the weights had arrived")
