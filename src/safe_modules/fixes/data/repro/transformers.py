from __future__ import annotations

import tempfile
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import IterableDataset, default_collate
from transformers import TrainingArguments

from safe_modules.fixes._repro import Outcome, Warnings
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import Regression, quiet_trainer, regression_data, weights

EXAMPLES = 48
DATA = [{"input_ids": [number] * (1 + 7 * number % 11)} for number in range(EXAMPLES)]
GROUPING: dict[str, Any] = (
    {"train_sampling_strategy": "group_by_length"}
    if "train_sampling_strategy" in TrainingArguments.__dataclass_fields__
    else {"group_by_length": True}
)


def pad(examples: list[Any]) -> dict[str, Tensor]:
    return {"input_ids": nn.utils.rnn.pad_sequence([torch.tensor(e["input_ids"]) for e in examples], batch_first=True)}


class Recorder(nn.Module):
    """Its output is each example's number."""

    def __init__(self, draws: bool = False) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))
        self.draws = draws
        self.seen: list[list[int]] = []

    def forward(self, input_ids: Tensor) -> dict[str, Tensor]:
        self.seen.append(input_ids[:, 0].tolist())
        if self.draws:
            torch.rand(input_ids.shape)  # As a collator that masks tokens does: so many for one rank, more for another.
        return {"loss": self.weight.sum()} if self.training else {"logits": input_ids[:, 0]}


def mask_at_random(rows: list[Any]) -> dict[str, Tensor]:
    batch = default_collate(rows)
    return batch | {"x": batch["x"] * (torch.rand(batch["x"].shape) > 0.3)}


def train_with_draws(device: str, folder: str, resume: bool) -> Tensor:
    settings: dict[str, Any] = {"max_steps": 6, "save_steps": 3, "learning_rate": 0.01}
    extras = {"data_collator": mask_at_random}
    trainer = quiet_trainer(device, folder, Regression(), regression_data(), extras=extras, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-3" if resume else None)
    return weights(trainer.model)


def resumed_draws(device: str) -> Outcome:
    """With a collator that masks at random, Trainer resumed inside an epoch ends on the weights of an unbroken run."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(train_with_draws, 1, device, folder, resume)[0] for resume in (False, True))
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[dict[str, Tensor]]:
        return iter(regression_data()[:12])


def train_on_a_stream(device: str, folder: str, step: int | None, settings: dict[str, Any]) -> Tensor:
    trainer = quiet_trainer(device, folder, Regression(), Stream(), max_steps=14, learning_rate=0.01, **settings)
    trainer.train(resume_from_checkpoint=step and f"{folder}/checkpoint-{step}")
    return weights(trainer.model)


def iterable_position(device: str) -> Outcome:
    """Trainer resumes a dataset with no length, in its second pass, at the sample where it stopped."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (
            on_ranks(train_on_a_stream, 1, device, folder, step, {"save_steps": 8})[0] for step in (None, 8)
        )
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")


def train_at_a_batch_size(device: str, folder: str, resume: bool, settings: dict[str, Any]) -> tuple[int, str]:
    """Returns how many examples this rank has seen, and the warnings."""
    model, seen, warnings = Regression(), [], Warnings("transformers")
    model.layers.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    trainer = quiet_trainer(device, folder, model, regression_data(), num_train_epochs=1, save_steps=3, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-3" if resume else None)
    return sum(seen), warnings.text


def changed_global_batch(device: str) -> Outcome:
    """Trainer, saved on two ranks and resumed on one, takes up the epoch where it stopped, or warns."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(train_at_a_batch_size, 2, device, folder, False, {})
        seen, warnings = on_ranks(train_at_a_batch_size, 1, device, folder, True, {})[0]
    is_told = "global batch" in warnings
    return Outcome(seen == 20 or is_told, f"it sees {seen} examples, where 20 were left; warned: {is_told}")


PER_EPOCH, STOP = EXAMPLES // 4, 18


def batches(device: str, folder: str, start: int = 0, draws: bool = True) -> list[list[int]]:
    model = Recorder(draws)
    settings = {"num_train_epochs": 3, "save_steps": 100 if start else 6, **GROUPING}
    trainer = quiet_trainer(device, folder, model, DATA, extras={"data_collator": pad}, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-{start}" if start else None)
    return model.seen


def length_grouped_epochs(device: str) -> Outcome:
    """With length grouping, two ranks together see every example in every epoch, resumed or not."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (on_ranks(batches, 2, device, folder, start) for start in (0, STOP))
    joined = [before[:STOP] + after for before, after in zip(unbroken, resumed, strict=True)]
    missed = [
        EXAMPLES - len({number for seen in run for batch in seen[PER_EPOCH : 2 * PER_EPOCH] for number in batch})
        for run in (unbroken, joined)
    ]
    return Outcome(not any(missed), f"the second epoch misses {missed[0]} of {EXAMPLES}, and {missed[1]} if resumed")


TO_PREDICT = 21


def _predict(device: str) -> list[int]:
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(device, folder, Recorder(), None, extras={"data_collator": pad}, **GROUPING)
        return trainer.predict(DATA[:TO_PREDICT]).predictions.tolist()


def predict_order(device: str) -> Outcome:
    """Row i of the predictions is for example i."""
    wrong = sum(row != number for row, number in zip(range(TO_PREDICT), on_ranks(_predict, 2, device)[0], strict=True))
    return Outcome(not wrong, f"{wrong} of {TO_PREDICT} predictions are in another example's row")
