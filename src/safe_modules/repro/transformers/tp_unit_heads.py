"""The unit styles give the logits of one process for six query and three key heads on two ranks."""

import importlib

from safe_modules.repro import Outcome
from safe_modules.repro._tp_transformers import compare_loaded, logits


def check(device: str) -> Outcome:
    try:
        styles = importlib.import_module("transformers.distributed.tensor_parallel").ALL_PARALLEL_STYLES
    except ModuleNotFoundError:
        styles = ()
    if "unit_colwise" not in styles:
        return Outcome(True, "this release has no unit styles")
    plan = {f"model.layers.*.self_attn.{name}_proj": "unit_colwise" for name in "qkv"}
    plan["model.layers.*.self_attn.o_proj"] = "unit_rowwise"
    options = {"distributed_config": {"tp_size": 2, "tp_plan": plan}}
    return compare_loaded(device, logits, options=options, num_attention_heads=6, num_key_value_heads=3)
