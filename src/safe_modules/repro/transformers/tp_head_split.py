"""Nine query and three key heads on two ranks, as in SmolLM2, train as one process does."""

from typing import Any

from safe_modules.repro import Outcome
from safe_modules.repro._tp_transformers import accumulated_gradients, compare_loaded


def check(device: str) -> Outcome:
    heads: dict[str, Any] = {"num_attention_heads": 9, "num_key_value_heads": 3, "hidden_size": 18}
    return compare_loaded(device, accumulated_gradients, "is invalid for input of size", **heads)
