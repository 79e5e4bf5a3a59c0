"""Trainer, saved on two ranks and resumed on one, takes up the epoch where it stopped, or warns that it does not."""

import tempfile
from typing import Any

from safe_modules.repro import Outcome
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data


def train(device: str, folder: str, resume: bool, settings: dict[str, Any]) -> tuple[int, str]:
    """Returns how many examples this rank has seen, and the warnings."""
    model, seen, warnings = Regression(), [], Warnings("transformers")
    model.layers.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    trainer = quiet_trainer(device, folder, model, regression_data(), num_train_epochs=1, save_steps=3, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-3" if resume else None)
    return sum(seen), warnings.text


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(train, 2, device, folder, False, {})
        seen, warnings = on_ranks(train, 1, device, folder, True, {})[0]
    is_told = "global batch" in warnings
    return Outcome(seen == 20 or is_told, f"it sees {seen} examples, where 20 were left; warned: {is_told}")
