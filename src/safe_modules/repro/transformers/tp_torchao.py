"""Two ranks that quantize a model as it loads give one process's logits."""

import importlib.util
import tempfile
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from safe_modules.repro import CannotRun, Outcome
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._tp_transformers import logits, save_tiny_model


def load_quantized(device: str, folder: str, scheme: Any = None) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig

    scheme = scheme or Int8WeightOnlyConfig()
    where = {"tp_plan": "auto"} if torch.distributed.get_world_size() > 1 else {"device_map": device}
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=transformers.TorchAoConfig(scheme), **where)


def _logits(device: str, folder: str) -> torch.Tensor:
    return logits(load_quantized(device, folder), device)["logits"]


def check(device: str) -> Outcome:
    if transformers.__version__.startswith("4."):
        return Outcome(True, "this transformers does not quantize the chunks of a sharded model")
    if importlib.util.find_spec("torchao") is None:
        raise CannotRun("it needs torchao")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        expected, got = (on_ranks(_logits, ranks, device, folder)[0] for ranks in (1, 2))
    gap = float((got - expected).abs().max())
    return Outcome(gap < 1e-4, f"logits differ from one process by {gap:.1e}")
