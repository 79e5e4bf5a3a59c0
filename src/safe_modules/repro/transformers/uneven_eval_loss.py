"""A causal model's eval_loss, on examples with few and many labels, is what one batch of them all gives."""

import tempfile
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from transformers import LlamaConfig, LlamaForCausalLM, default_data_collator

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._trainer import SIZES, quiet_trainer, token_data


def causal_model() -> nn.Module:
    torch.manual_seed(0)
    return LlamaForCausalLM(LlamaConfig(**SIZES, initializer_range=0.5))


def relative_error(device: str, build: Callable[[], nn.Module], examples: int, batch_size: int) -> float:
    data: list[Any] = token_data()[:examples]
    for number, example in enumerate(data):
        example["labels"] = example["labels"].masked_fill(torch.arange(8) <= number % 7, -100)
    model = build().eval()
    expected = model(**default_data_collator(data))["loss"].item()
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(device, folder, model, None, per_device_eval_batch_size=batch_size)
        return abs(trainer.evaluate(data)["eval_loss"] / expected - 1)


def check(device: str) -> Outcome:
    error = on_ranks(relative_error, 1, device, causal_model, 14, 2)[0]
    return Outcome(error < 1e-5, f"eval_loss is off by {error:.2%}")
