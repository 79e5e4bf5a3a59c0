"""Collectives on one column of a matrix change that column, and nothing else."""

import torch
import torch.distributed as dist

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks, random_tensor


def _wrong_elements(device: str) -> int:
    group, wrong = dist.new_group(backend="gloo"), 0
    first, second = (random_tensor(4, 3, seed=rank, device=device) for rank in range(2))
    for is_sum in (False, True):
        matrix = (second if dist.get_rank() else first).clone()
        expected = torch.cat([(first + second if is_sum else first)[:, :1], matrix[:, 1:]], dim=1)
        dist.all_reduce(matrix[:, 0], group=group) if is_sum else dist.broadcast(matrix[:, 0], 0, group=group)
        wrong += int(matrix.ne(expected).sum())
    return wrong


def check(device: str) -> Outcome:
    wrong = sum(on_ranks(_wrong_elements, 2, device))
    return Outcome(not wrong, f"{wrong} of 48 elements are wrong")
