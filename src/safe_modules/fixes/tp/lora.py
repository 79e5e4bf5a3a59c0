from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.tp._sharding import HF_PLAN, announce

FIX = Fix(
    id="peft.tp-lora",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="LoRA on a model loaded with a tensor-parallel plan raises a size mismatch in its first forward.",
    cause="The adapter has the layer's full width, while the layer takes or gives only this rank's slice.",
    remedy="Keep the adapter whole on every rank, and gather its input or slice its output.",
    affected="peft 0.16.0, at least; 0.22.0 only after torch's parallelize_module",
    log_lines=("result + lora_B(lora_A(\nmust match the size of tensor",),
    relies_on=(*RANKS, HF_PLAN),
)

PARAMETERS = ("self", "lora_config", "adapter_name", "target", "target_name", "parent")


def _torch_style(layer: Any) -> str | None:
    splits = sys.modules.get("safe_modules.nn._tp.splits")  # Not imported unless something has been sharded.
    split = splits.noted_split(layer) if splits else None
    return {"output": "colwise", "input": "rowwise"}[split.side] if split else None


@FIX.wraps("peft.tuners.lora.model", "LoraModel._create_and_replace", *PARAMETERS)
def _create_and_replace(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    call = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    layer, name = getattr(call["parent"], call["target_name"]), call["adapter_name"]
    base = layer.get_base_layer()
    style = vars(base).get("_hf_tp_plan") or _torch_style(base)
    if style not in ("colwise", "rowwise") or name not in layer.lora_A:
        return
    down, up = layer.lora_A[name], layer.lora_B[name]
    base_is_sharded, *adapter_is_sharded = (
        hasattr(getattr(m, "weight", None), "device_mesh") for m in (base, down, up)
    )
    if not base_is_sharded or any(adapter_is_sharded) or base.weight.shape != (up.out_features, down.in_features):
        return

    from safe_modules.nn._tp.adapters import fit_adapter

    mesh = base.weight.device_mesh
    with no_way_back():
        fit_adapter(down, up, mesh, style == "rowwise", announce(FIX, mesh.get_group(mesh.ndim - 1)))
    FIX.repaired("fitted LoRA adapters to tensor-parallel layers")
