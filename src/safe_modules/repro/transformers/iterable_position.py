"""Trainer resumes a dataset with no length, in its second pass, at the sample where it stopped."""

import tempfile
from collections.abc import Iterator
from typing import Any

from torch import Tensor
from torch.utils.data import IterableDataset

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data, weights


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return iter(regression_data()[:12])


def train(device: str, folder: str, step: int | None, settings: dict[str, Any]) -> Tensor:
    trainer = quiet_trainer(device, folder, Regression(), Stream(), max_steps=14, learning_rate=0.01, **settings)
    trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}")
    return weights(trainer.model)


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(train, 1, device, folder, step, {"save_steps": 8})[0] for step in (None, 8))
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
