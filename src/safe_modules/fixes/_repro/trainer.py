"""A quiet Trainer on a small model."""

from __future__ import annotations

import os
from typing import Any

import torch
import torch._dynamo  # Each rank would import it anew.
from accelerate.utils import extract_model_from_parallel
from torch import Tensor, nn
from transformers import PrinterCallback, Trainer, TrainingArguments

from safe_modules.fixes._repro.ranks import random_tensor
from safe_modules.testing import enable_cpu_fsdp

extract_model_from_parallel(nn.Identity())  # Its first call imports DeepSpeed, which each rank would repeat.
# transformers 4 loads a CPU rank's optimizer onto "cpu:0", which torch.load refuses.
torch.serialization.register_package(11, lambda _: None, lambda storage, tag: storage if tag == "cpu:0" else None)

SIZES: dict[str, Any] = {
    "vocab_size": 64,
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
}


class Regression(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.2), nn.Linear(64, 1))

    def forward(self, x: Tensor, labels: Tensor) -> dict[str, Tensor]:
        return {"loss": (self.layers(x).squeeze(-1) - labels).square().mean()}


def regression_data() -> list[dict[str, Tensor]]:
    return [{"x": row, "labels": row.sum()} for row in random_tensor(32, 4, seed=0)]


def token_data() -> list[dict[str, Tensor]]:
    rows = torch.randint(3, 60, (32, 8), generator=torch.Generator().manual_seed(0))
    return [{"input_ids": row, "labels": row} for row in rows]


def fsdp_settings(device: str, version: int, state_dict_type: str) -> dict[str, Any]:
    """The training arguments that shard a Llama."""
    if device == "cpu":
        enable_cpu_fsdp()
    # transformers 4 leaves these two to `accelerate launch`.
    os.environ.update(FSDP_VERSION=str(version), FSDP_STATE_DICT_TYPE=state_dict_type)
    config = {
        "version": version,
        "state_dict_type": state_dict_type,
        "sync_module_states": False,
        "transformer_layer_cls_to_wrap": ["LlamaDecoderLayer"],
    }
    return {"fsdp": "full_shard auto_wrap", "fsdp_config": config, "use_cpu": False, "optim": "adamw_torch"}


def quiet_trainer(
    device: str,
    folder: str,
    model: nn.Module,
    data: Any,
    kind: type = Trainer,
    extras: dict[str, Any] | None = None,
    **settings: Any,
) -> Any:
    """`settings` are training arguments, and `extras` the Trainer's own."""
    defaults = {"per_device_train_batch_size": 2, "ddp_find_unused_parameters": False, "use_cpu": device == "cpu"}
    arguments = TrainingArguments(folder, report_to=[], disable_tqdm=True, **defaults | settings)
    trainer = kind(model, arguments, train_dataset=data, **extras or {})
    trainer.remove_callback(PrinterCallback)
    return trainer


def weights(model: nn.Module) -> Tensor:
    return nn.utils.parameters_to_vector(model.parameters()).detach().cpu()
