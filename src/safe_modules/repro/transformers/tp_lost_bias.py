"""After a forward, a model with biases still has all the weights that one process has."""

from typing import Any

from torch import Tensor

from safe_modules.repro import Outcome
from safe_modules.repro._tp import whole
from safe_modules.repro._tp_transformers import compare_loaded, logits


def _weights_after_forward(model: Any, device: str) -> dict[str, Tensor]:
    return logits(model, device) | {name: whole(tensor) for name, tensor in model.state_dict().items()}


def check(device: str) -> Outcome:
    return compare_loaded(device, _weights_after_forward, attention_bias=True)
