"""With a collator that masks at random, Trainer resumed inside an epoch ends on the weights of an unbroken run."""

import tempfile
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import default_collate

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data, weights


def mask_at_random(rows: list[Any]) -> dict[str, Tensor]:
    batch = default_collate(rows)
    return batch | {"x": batch["x"] * (torch.rand(batch["x"].shape) > 0.3)}


def train(device: str, folder: str, resume: bool) -> Tensor:
    settings: dict[str, Any] = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01}
    extras = {"data_collator": mask_at_random}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-3" if resume else None)
    return weights(trainer.model)


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(train, 1, device, folder, resume)[0] for resume in (False, True))
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
