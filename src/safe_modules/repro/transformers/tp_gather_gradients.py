"""A mixture of experts has one process's gradients, with its router's own loss too."""

from typing import Any

from torch import Tensor

from safe_modules.repro import Outcome
from safe_modules.repro._tp import TOKENS
from safe_modules.repro._tp_transformers import compare_loaded

EXPERTS = {"moe_num_experts": 4, "moe_k": 2, "moe_intermediate_size": 8, "moe_layer_start_index": 0}


def _replicated_gradients(model: Any, device: str) -> dict[str, Tensor]:
    batch = TOKENS[0].to(device)
    model(batch, labels=batch, output_router_logits=True).loss.backward()
    names = ("model.layers.0.mlp.gate.weight", "model.layers.0.post_attention_layernorm.weight")
    return {f"gradient of {name}": model.get_parameter(name).grad.cpu() for name in names}


def check(device: str) -> Outcome:
    settings: dict[str, Any] = {"router_aux_loss_coef": 1.0, "tie_word_embeddings": False, **EXPERTS}
    return compare_loaded(device, _replicated_gradients, family="ernie4_5_moe", **settings)
