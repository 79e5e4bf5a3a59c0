"""Two ranks that quantize a model as it loads give one process's logits, or say that they do not."""

import importlib.util
import tempfile
from typing import Any

import torch
import transformers
from transformers import AutoModelForCausalLM

from safe_modules.repro import CannotRun, Outcome
from safe_modules.repro._logs import Warnings
from safe_modules.repro._ranks import on_ranks
from safe_modules.repro._tp_transformers import logits, save_tiny_model


def load_quantized(device: str, folder: str, group_size: int | None = None) -> Any:
    from torchao.quantization import Int8WeightOnlyConfig, PerGroup, PerRow

    scheme = Int8WeightOnlyConfig(granularity=PerGroup(group_size) if group_size else PerRow())
    where = {"tp_plan": "auto"} if torch.distributed.get_world_size() > 1 else {"device_map": device}
    return AutoModelForCausalLM.from_pretrained(folder, quantization_config=transformers.TorchAoConfig(scheme), **where)


def _logits_and_warnings(device: str, folder: str) -> tuple[torch.Tensor, str]:
    warnings = Warnings()
    return logits(load_quantized(device, folder), device)["logits"], warnings.text


def check(device: str) -> Outcome:
    if transformers.__version__.startswith("4."):
        return Outcome(True, "this transformers does not quantize the chunks of a sharded model")
    if importlib.util.find_spec("torchao") is None:
        raise CannotRun("it needs torchao")
    with tempfile.TemporaryDirectory() as folder:
        save_tiny_model(folder)
        (expected, _), (got, said) = (on_ranks(_logits_and_warnings, n, device, folder)[0] for n in (1, 2))
    gap, is_said = float((got - expected).abs().max()), "o_proj" in said
    return Outcome(gap < 1e-4 or is_said, f"logits differ from one process by {gap:.1e}; a warning says so: {is_said}")
