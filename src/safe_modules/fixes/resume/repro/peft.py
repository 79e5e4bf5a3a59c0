import tempfile
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import SIZES, fsdp_settings, quiet_trainer, token_data, weights


def train(device: str, folder: str, resume: bool, lora: dict[str, Any]) -> Tensor:
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False))
    model = get_peft_model(model, LoraConfig(target_modules=["v_proj", "down_proj"], **lora))
    settings = fsdp_settings(device, 1, "FULL_STATE_DICT")
    trainer = quiet_trainer(device, folder, model, token_data(), max_steps=3, save_steps=2, **settings)
    trainer.train(resume_from_checkpoint=f"{folder}/checkpoint-2" if resume else None)
    return weights(trainer.model)


def fsdp_adapter_load(device: str) -> Outcome:
    """Trainer resumes LoRA under FSDP1 with the adapter that it saved."""
    with tempfile.TemporaryDirectory() as folder:
        unbroken, resumed = (torch.cat(on_ranks(train, 2, device, folder, resume, {})) for resume in (False, True))
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
