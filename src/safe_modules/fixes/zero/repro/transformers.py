from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes.zero.repro.towers import TowersJob, initialize


def tiny_llama() -> Any:
    sizes: dict[str, Any] = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))


def _save(device: str, build: Callable[[], Any], folder: str) -> Outcome:
    initialize(model := build(), TowersJob({"stage": 3}, []))
    try:
        model.save_pretrained(folder, is_main_process=dist.get_rank() == 0)
    except RuntimeError as error:
        if "ZeRO" not in str(error):
            raise
        return Outcome(not any(Path(folder).glob("*.safetensors")), "refused")
    files = Path(folder).glob("*.safetensors") if dist.get_rank() == 0 else ()
    sizes = [tensor.numel() for file in files for tensor in load_file(file).values()]
    return Outcome(bool(sizes) and all(sizes), f"{sizes.count(0)} of the {len(sizes)} saved tensors are empty")


def check_save(device: str, build: Callable[[], Any]) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(_save, 2, device, build, folder)[0]


def zero_empty_save(device: str) -> Outcome:
    """Under ZeRO-3, `save_pretrained` writes the weights, or raises before it has written any."""
    return check_save(device, tiny_llama)
