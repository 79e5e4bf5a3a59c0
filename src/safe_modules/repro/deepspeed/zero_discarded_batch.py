"""Under ZeRO, a batch whose gradient `zero_grad()` discards leaves no trace in the weights."""

import torch.distributed as dist
from torch import Tensor

from safe_modules.repro import Outcome
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize, run, train_plain

JOB = Job({"stage": 2}, [("abc", "abc")] * 2)


def _train(device: str) -> Tensor:
    engine = initialize(Towers(), JOB)
    engine.backward(engine(99, dist.get_rank(), "abc"))
    engine.zero_grad()
    return run(engine, JOB)


def check(device: str) -> Outcome:
    gap = float((on_ranks(_train, 2, device)[0] - on_ranks(train_plain, 1, device, JOB)[0]).abs().max())
    return Outcome(gap < 1e-6, f"weights differ from one process that never saw the batch by {gap:.1e}")
