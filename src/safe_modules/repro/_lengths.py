"""Examples of many lengths, whose first token is their number, for Trainer's length grouping."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from transformers import TrainingArguments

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
