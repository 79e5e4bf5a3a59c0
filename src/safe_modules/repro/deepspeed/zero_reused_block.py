"""Under ZeRO-2, a layer that runs twice, each time in a reentrant checkpoint, is trained as in one process."""

from typing import Any

from torch import Tensor
from torch.utils.checkpoint import checkpoint

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._branching import Towers
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize, run, train_plain


class Checkpointed(Towers):
    def tower(self, letter: str, x: Tensor) -> Any:
        return checkpoint(self.towers[letter], x, use_reentrant=True)


def train(device: str, job: Job) -> Tensor:
    return run(initialize(Checkpointed(), job), job)


@fault_if_raises("has already been reduced")
def check(device: str) -> Outcome:
    job = Job({"stage": 2, "reduce_bucket_size": 100}, [("abca", "abca")] * 2)
    gap = float((on_ranks(train, 2, device, job)[0] - on_ranks(train_plain, 1, device, job)[0]).abs().max())
    return Outcome(gap < 1e-6, f"weights differ from one process by {gap:.1e}")
