"""Clipping under FSDP1, where each rank would scale its shard by that shard's own norm."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import ONLY_READS_A_NORM, RANKS
from safe_modules.fixes.fsdp import fsdp1_shards

SHARDS = Fix(
    id="torch.fsdp-clip-shards",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Under FSDP1, torch.nn.utils.clip_grad_norm_ silently scales each rank's shard by a factor of its own.",
    cause="A shard is a plain tensor, so the function takes its norm for that of the whole gradient.",
    remedy="Warn, and name FSDP's own method. One rank may call the function alone, so it cannot communicate.",
    links=("https://github.com/pytorch/pytorch/issues/72548", "https://github.com/ContextualAI/HALOs/issues/15"),
)


@SHARDS.wraps("torch.nn.utils.clip_grad", "clip_grad_norm_", "parameters")
def _torchs_clip(original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced() or (shards := sys.modules.get("safe_modules.fixes.fsdp._shards")) is None:
        return original(parameters, *args, **kwargs)
    with no_way_back():  # An iterator cannot be read again.
        listed = [parameters] if isinstance(parameters, sys.modules["torch"].Tensor) else list(parameters)
        if any(shards.by_sharding(listed)):
            SHARDS.warn(
                "torch.nn.utils.clip_grad_norm_ was given FSDP1's shards, so the norm is that of this rank's part. To "
                "clip or log the whole gradient, call model.clip_grad_norm_(max_norm) on every rank."
            )
    return original(listed or parameters, *args, **kwargs)  # torch warns of a generator that is empty.


@SHARDS.on(fsdp1_shards)
def _is_watched(unit: Any) -> None:
    """The moment itself is all that it takes."""


SUBSET = Fix(
    id="accelerate.fsdp-clip-subset",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under FSDP1, accelerator.clip_grad_norm_ on the trainable parameters scales each shard by its own norm.",
    cause="It uses FSDP's method only if it is given all of a model's parameters, and otherwise torch's function.",
    remedy="Take the norm of the given parameters over all their shards.",
    links=("https://github.com/ContextualAI/HALOs/issues/15", "https://github.com/pytorch/pytorch/issues/72548"),
    relies_on=(*RANKS, Names("accelerate.accelerator", "Accelerator", "_models")),
    acts_together=True,
)


@SUBSET.wraps("accelerate.accelerator", "Accelerator.clip_grad_norm_", "self", "parameters", "max_norm", "norm_type")
def _accelerates_clip(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    parameters: Any,
    max_norm: float,
    norm_type: float = 2,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_fsdp1 = accelerator.distributed_type == "FSDP" and not accelerator.is_fsdp2
    if not is_fsdp1 or max_norm >= ONLY_READS_A_NORM or args or kwargs:
        return original(accelerator, parameters, max_norm, norm_type, *args, **kwargs)
    import torch

    from safe_modules.fixes.fsdp import _shards

    parameters = list(parameters)
    models = [list(model.parameters()) for model in accelerator._models]
    if any(list(map(id, each)) == list(map(id, parameters)) for each in models):
        return original(accelerator, parameters, max_norm, norm_type)
    members = _shards.by_sharding(parameters)
    if not all(_shards.involve_every_rank(own, each) for each, own in members.items() if each):
        return original(accelerator, parameters, max_norm, norm_type)  # Other ranks may not be in this call.
    if not any(members) or not all(each.all_have(SUBSET.id) for each in members if each):
        return original(accelerator, parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    norm = _shards.total_norm(members, float(norm_type))
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    SUBSET.repaired("clipped by the norm of the whole gradient, rather than that of this rank's shard")
    return norm


@SUBSET.on(fsdp1_shards)
def _announce(unit: Any) -> None:
    from safe_modules._runtime.ranks import Ranks

    Ranks.of(unit.process_group).announce(SUBSET.id)
