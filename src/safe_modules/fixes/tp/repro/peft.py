from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes.tp.repro.transformers import accumulated_gradients, compare_loaded


def lora_gradients(model: Any, device: str) -> dict[str, Tensor]:
    torch.manual_seed(0)
    config = LoraConfig(r=2, lora_alpha=1, target_modules="all-linear", init_lora_weights=False)
    return accumulated_gradients(get_peft_model(model, config), device)


def tp_lora(device: str) -> Outcome:
    """LoRA's gradients on an even split equal those of one process."""
    return compare_loaded(device, lora_gradients, "must match the size of tensor")
