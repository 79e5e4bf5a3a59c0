"""A tiny transformers model, loaded with a tensor-parallel plan and whole."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from safe_modules.repro import Outcome
from safe_modules.repro._tp import TOKENS, compare, gradients

Observe = Callable[[Any, str], dict[str, Tensor]]


def logits(model: Any, device: str) -> dict[str, Tensor]:
    with torch.no_grad():
        return {"logits": model(TOKENS[0].to(device)).logits.cpu()}


def accumulated_gradients(model: Any, device: str) -> dict[str, Tensor]:
    for batch in TOKENS.to(device):
        model(batch, labels=batch).loss.backward()
    return gradients(model)


def _load_and_observe(device: str, sharded: bool, folder: str, observe: Observe, options: dict[str, Any]) -> Any:
    model = AutoModelForCausalLM.from_pretrained(folder, **options if sharded else {})
    return observe(model if sharded else model.to(device), device)


def save_tiny_model(folder: str, family: str = "llama", **settings: Any) -> None:
    sizes = {"vocab_size": 32, "hidden_size": 24, "intermediate_size": 20, "num_hidden_layers": 1, "head_dim": 8}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = AutoConfig.for_model(family, initializer_range=0.2, **sizes | heads | settings)
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)


def compare_loaded(
    device: str,
    observe: Observe,
    known_error: str | None = None,
    options: dict[str, Any] | None = None,
    family: str = "llama",
    **settings: Any,
) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder, family, **settings)
        return compare(_load_and_observe, device, known_error, folder, observe, options or {"tp_plan": "auto"})
