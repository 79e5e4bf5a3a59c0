import tempfile
from typing import Any

import torch
from torch import Tensor
from transformers import LlavaConfig, LlavaForConditionalGeneration

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import SIZES, quiet_trainer, token_data, weights


def _train(device: str, folder: str, resume: str | None) -> Tensor:
    model = LlavaForConditionalGeneration.from_pretrained(f"{folder}/base")
    settings: dict[str, Any] = {"max_steps": 3, "save_steps": 2, "ddp_find_unused_parameters": True}
    trainer = quiet_trainer(device, folder, model, token_data(), learning_rate=0.01, **settings)
    trainer.train(resume_from_checkpoint=resume)
    return weights(trainer.model)


def _create(device: str, folder: str) -> None:
    torch.manual_seed(0)
    vision = {**SIZES, "model_type": "clip_vision_model", "image_size": 8, "patch_size": 4}
    config = LlavaConfig(text_config={**SIZES, "model_type": "llama"}, vision_config=vision, image_token_index=63)
    LlavaForConditionalGeneration(config).save_pretrained(f"{folder}/base")


def renamed_weights(device: str) -> Outcome:
    """Trainer resumes a vision-language model, whose names on disk differ from its own, with all its weights."""
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(_create, 1, device, folder)
        unbroken, resumed = (on_ranks(_train, 1, device, folder, path)[0] for path in (None, f"{folder}/checkpoint-2"))
    gap = float((resumed - unbroken).abs().max())
    return Outcome(gap == 0, f"the resumed run ends {gap:.2g} from the unbroken one")
