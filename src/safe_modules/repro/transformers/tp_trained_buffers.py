"""After a step, the buffers of a model with linear attention are those of one process."""

from typing import Any

import torch
from torch import Tensor

from safe_modules.repro import Outcome
from safe_modules.repro._tp import TOKENS, whole
from safe_modules.repro._tp_transformers import compare_loaded


def _decay_after_a_step(model: Any, device: str) -> dict[str, Tensor]:
    batch = TOKENS[0].to(device)
    model(batch, labels=batch).loss.backward()
    torch.optim.SGD(model.parameters(), 1.0, foreach=False).step()
    return {name: whole(tensor) for name, tensor in model.state_dict().items() if name.endswith("_decay")}


def check(device: str) -> Outcome:
    sizes: dict[str, Any] = {"num_hidden_layers": 2, "num_local_experts": 2, "block_size": 4}
    return compare_loaded(device, _decay_after_a_step, family="minimax", **sizes)
