"""A resumed run whose metric never improves stops at the step where an unbroken one does."""

import tempfile
from typing import Any

from transformers import EarlyStoppingCallback

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import Regression, quiet_trainer, regression_data


def last_step(device: str, folder: str, resume_at: int | None, patiences: tuple[int, ...] = (3,)) -> int:
    extras = {"eval_dataset": regression_data()[:2], "callbacks": list(map(EarlyStoppingCallback, patiences))}
    settings: dict[str, Any] = {"eval_strategy": "steps", "eval_steps": 1, "metric_for_best_model": "loss"}
    settings |= {"save_steps": 1, "learning_rate": 0.0}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, **settings)
    return trainer.train(resume_from_checkpoint=resume_at and f"{folder}/checkpoint-{resume_at}").global_step


def check(device: str) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(last_step, 1, device, folder, step)[0] for step in (None, 3))
    return Outcome(resumed == unbroken, f"it stops at step {resumed}, and the unbroken run at {unbroken}")
