"""Optimizers that work on whole layers or matrices, under ZeRO."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import works_by_layer
from safe_modules.fixes.zero import ENGINE

_MUON = "deepspeed.runtime.zero.muon.muon_optimizer"

FLAT = Fix(
    id="deepspeed.zero-flat-optimizer",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="Under ZeRO, Adafactor, LAMB and other optimizers that work by layer are silently another algorithm.",
    cause="The optimizer is given one flat shard for each group, so its norms and factors span parts of many layers.",
    remedy="Warn at the first step, and name the optimizer.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/490",),
    relies_on=(Names(ENGINE, "DeepSpeedEngine", "optimizer"),),
)

_FLATTENING = {"DeepSpeedZeroOptimizer", "DeepSpeedZeroOptimizer_Stage3", "BF16_Optimizer", "FP16_Optimizer"}
_seen: Slot[bool] = Slot("seen")


@FLAT.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _first_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _seen.get(engine):
        _seen.set(engine, True)
        is_flat = any(kind.__name__ in _FLATTENING for kind in type(engine.optimizer).__mro__)
        if is_flat and (name := works_by_layer(engine.optimizer.optimizer)):
            FLAT.warn(
                f"{name} works by layer or by matrix, but DeepSpeed gives it flat shards that span many layers, so "
                f"this job does not compute {name}'s update. Use an optimizer that works by element, such as AdamW, or "
                "train under DDP, or under FSDP2 with an optimizer that takes DTensors."
            )
    return original(engine, *args, **kwargs)


MUON_CLIP = Fix(
    id="deepspeed.zero-muon-clip",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="Under ZeRO, DeepSpeed's Muon takes steps that are far too small, though the gradient is below the clip.",
    cause="gradient_clipping is applied to the orthogonalized update, whose norm depends on the layers' shapes alone.",
    remedy="Warn when the clip has shrunk one of the first steps, and say by how much.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/8439",),
    relies_on=(Names(ENGINE, "DeepSpeedEngine", "optimizer _global_grad_norm"),),
    only_where_targets_exist=True,
)

_LOOKS = 4
"""Each waits for the device. The update's norm hardly changes, but a loss scaler may skip the first steps."""

_looks_left: Slot[int] = Slot("looks left")


@MUON_CLIP.wraps(_MUON, "MuonWithAuxAdam.__init__", new_in="0.17.6")
def _muon_is_built(original: Callable[..., None], muon: Any, /, *args: Any, **kwargs: Any) -> None:
    original(muon, *args, **kwargs)
    if any(group.get("use_muon") and group["params"] for group in muon.param_groups):
        _looks_left.set(muon, _LOOKS)


@MUON_CLIP.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _muon_steps(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(engine, *args, **kwargs)
    muon = None if _looks_left.is_empty() else getattr(engine.optimizer, "optimizer", None)
    if not (looks := _looks_left.get(muon)) or not engine.zero_optimization() or engine.optimizer.overflow:
        return result
    _looks_left.set(muon, looks - 1)
    limit = engine.gradient_clipping()
    if limit and limit < (norm := float(engine._global_grad_norm or 0)) < math.inf:
        _looks_left.pop(muon)
        MUON_CLIP.warn(
            f"ZeRO clips Muon's orthogonalized update, and not the gradient, so this step was {limit / norm:.2g} times "
            'as large as without ZeRO, and every step will be. Set "gradient_clipping" to 0, or under Trainer '
            "max_grad_norm.",
            topic="clipped",
        )
    return result
