from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.tp._sharding import (
    HF_PLAN,
    PLAIN_SINCE,
    WRAPPED,
    Sharded,
    announce,
    torch_shards,
    transformers_shards,
)

FIX = Fix(
    id="peft.tp-lora",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom="LoRA on a tensor-parallel model raises a size mismatch in its first forward, or trains to wrong weights.",
    changes_results=True,
    cause="The layer takes or gives only this rank's slice. The adapter is whole, or its parts are not summed.",
    remedy="Keep the adapter whole on every rank, and gather its input or slice its output.",
    log_lines=(
        "result + lora_B(lora_A(\nmust match the size of tensor && tp_plan",
        "result + lora_B(lora_A(\nis invalid for input of size && tp_plan",
    ),
    shared_lines=(
        "result + lora_B(lora_A(\nmust match the size of tensor",
        "result + lora_B(lora_A(\nis invalid for input of size",
    ),
    relies_on=(*RANKS, HF_PLAN, Names(WRAPPED, "RowwiseParallel", "_from_local_last_dim_shard", new_in="5.21")),
)

_MODEL, _LAYER = "peft.tuners.lora.model", "peft.tuners.lora.layer"
PARAMETERS = ("self", "lora_config", "adapter_name", "target", "target_name", "parent")


class _Sliced(NamedTuple):
    """A linear layer that takes or gives only this rank's features. The widths are the whole ones."""

    is_rowwise: bool
    in_features: int
    out_features: int
    mesh: Any


_by_transformers: Slot[_Sliced] = Slot("sliced")
_takes_whole_adapter: Slot[bool] = Slot("takes_whole_adapter")
"""For the layer that is being given an adapter."""


def _is_plain_lora(config: Any) -> bool:
    """DoRA, and initialisations such as PiSSA, compute with the layer's own weight, of which a rank has a chunk."""
    return not getattr(config, "use_dora", False) and config.init_lora_weights in (True, False, "gaussian")


def _left_to_us(base: Any) -> _Sliced | None:
    """peft fits adapters itself from 0.19 to the layers that transformers marks, and from 0.21 to all its layers."""
    peft, style = vars(sys.modules[_MODEL]), vars(base).get("_hf_tp_plan")
    splits = sys.modules.get("safe_modules.nn._tp.splits")  # Not imported unless something has been sharded.
    if splits and (split := splits.noted_split(base)):
        style = {"output": "colwise", "input": "rowwise"}[split.side]
    elif "get_tp_plan_and_mesh" in peft or (style and "TpInfo" in peft):
        return None
    if style in ("colwise", "rowwise") and hasattr(getattr(base, "weight", None), "device_mesh"):
        return _Sliced(style == "rowwise", base.weight.shape[1], base.weight.shape[0], base.weight.device_mesh)
    return _by_transformers.get(base)


@FIX.wraps(_MODEL, "LoraModel._create_and_replace", *PARAMETERS)
def _create_and_replace(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call = dict(zip(PARAMETERS, args, strict=False)) | kwargs
    target = call["target"].get_base_layer() if hasattr(call["target"], "get_base_layer") else call["target"]
    _correct_widths(target)
    _takes_whole_adapter.set(target, _is_plain_lora(call["lora_config"]))
    try:
        original(*args, **kwargs)
    finally:
        _takes_whole_adapter.pop(target)
    layer, name = getattr(call["parent"], call["target_name"]), call["adapter_name"]
    if name not in getattr(layer, "lora_A", ()):
        return
    down, up = layer.lora_A[name], layer.lora_B[name]
    if (sliced := _left_to_us(layer.get_base_layer())) is None:
        return _declare_whole_width(down)
    is_sharded = any(hasattr(getattr(each, "weight", None), "device_mesh") for each in (down, up))
    if is_sharded or not isinstance(down, sys.modules["torch"].nn.Linear):
        return
    if (down.weight.shape[1], up.weight.shape[0]) != (sliced.in_features, sliced.out_features):
        return FIX.warn(
            "this adapter is made from one rank's chunk of a tensor-parallel layer, and nothing sums the ranks' parts, "
            "so it will train wrongly. Use plain LoRA, or shard the model in another way.",
            topic="chunk",
        )

    from safe_modules.nn._tp.adapters import fit_adapter

    mesh = sliced.mesh
    with no_way_back():
        fit_adapter(down, up, mesh, sliced.is_rowwise, announce(FIX, mesh.get_group(mesh.ndim - 1)))
    FIX.repaired("fitted LoRA adapters to tensor-parallel layers")


def _correct_widths(base: Any) -> None:
    """transformers 5.4 to 5.15 divides a layer's width by the ranks for its weight, and again for its bias."""
    if _by_transformers.get(base) and type(base) is sys.modules["torch"].nn.Linear:
        outputs, inputs = base.weight.shape
        if base.out_features < outputs or base.in_features < inputs:
            base.out_features, base.in_features = outputs, inputs
            FIX.repaired("corrected the widths of a layer with a bias, by which its adapter is sized")


def _declare_whole_width(down: Any) -> None:
    """peft 0.21 leaves its own chunk's width on a row-wise adapter, where transformers from 5.21 reads the whole."""
    reads_it = hasattr(getattr(sys.modules.get(WRAPPED), "RowwiseParallel", None), "_from_local_last_dim_shard")
    if reads_it and hasattr(getattr(down, "weight", None), "device_mesh") and down.in_features != down.weight.shape[1]:
        down.in_features = down.weight.shape[1]
        FIX.repaired("told a row-wise LoRA adapter the whole width of its input")


@FIX.wraps(_LAYER, "LoraLayer.__init__", "self", "base_layer")
def _give_whole_widths(original: Callable[..., None], layer: Any, /, *args: Any, **kwargs: Any) -> None:
    """From 0.18, peft sizes an adapter by this rank's chunk. It then runs, but nothing sums the ranks' parts."""
    original(layer, *args, **kwargs)
    if _takes_whole_adapter.get(layer.get_base_layer()) and (sliced := _left_to_us(layer.get_base_layer())):
        layer.in_features, layer.out_features = sliced.in_features, sliced.out_features


@FIX.wraps(_LAYER, "Linear.get_delta_weight")
def _cut_for_merging(original: Callable[..., Any], layer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For a layer whose weight is this rank's chunk, as a plain tensor."""
    delta, base = original(layer, *args, **kwargs), layer.get_base_layer()
    if (sliced := _by_transformers.get(base)) is None or delta.shape == base.weight.shape:
        return delta
    from safe_modules.nn._tp.splits import chunks

    dim = int(sliced.is_rowwise)
    own = chunks(delta.shape[dim], sliced.mesh.size())[sliced.mesh.get_local_rank()]
    return delta.narrow(dim, own.start, len(own))


@FIX.on(transformers_shards(since=PLAIN_SINCE))
def _note_widths(sharded: Sharded) -> None:
    """These releases leave either no mark on a layer, or no trace of its whole widths."""
    for layer, split in sharded.splits().items():
        if split.side != "unknown" and not split.by_unit:
            _by_transformers.set(
                layer, _Sliced(split.side == "input", layer.in_features, layer.out_features, sharded.mesh)
            )


@FIX.on(torch_shards)
def _have_styles_noted(sharded: Sharded) -> None:
    """The moment itself notes each layer's style, which torch does not keep."""
