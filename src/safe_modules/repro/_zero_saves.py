"""`save_pretrained` on a model that ZeRO-3 has partitioned."""

from __future__ import annotations

import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch.distributed as dist
from safetensors.torch import load_file
from transformers import LlamaConfig, LlamaForCausalLM

from safe_modules.repro import Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._towers import Job, initialize


def tiny_llama() -> Any:
    sizes: dict[str, Any] = {"vocab_size": 16, "hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(num_hidden_layers=1, **sizes))


def _save(device: str, build: Callable[[], Any], folder: str) -> Outcome:
    initialize(model := build(), Job({"stage": 3}, []))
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
