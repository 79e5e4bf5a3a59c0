from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.torch import ONLY_READS_A_NORM, fsdp1_shards

FIX = Fix(
    id="accelerate.fsdp-clip-subset",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under FSDP1, accelerator.clip_grad_norm_ on the trainable parameters scales each shard by its own norm.",
    cause="It uses FSDP's method only if it is given all of a model's parameters, and otherwise torch's function.",
    remedy="Take the norm of the given parameters over all their shards.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/ContextualAI/HALOs/issues/15", "https://github.com/pytorch/pytorch/issues/72548"),
    relies_on=(*RANKS, Names("accelerate.accelerator", "Accelerator", "_models")),
    acts_together=True,
)


@FIX.wraps("accelerate.accelerator", "Accelerator.clip_grad_norm_", "self", "parameters", "max_norm", "norm_type")
def _clip_grad_norm(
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

    from safe_modules._fsdp import shards

    parameters = list(parameters)
    models = [list(model.parameters()) for model in accelerator._models]
    if any(list(map(id, each)) == list(map(id, parameters)) for each in models):
        return original(accelerator, parameters, max_norm, norm_type)
    members = shards.by_sharding(parameters)
    if not all(shards.involve_every_rank(own, each) for each, own in members.items() if each):
        return original(accelerator, parameters, max_norm, norm_type)  # Other ranks may not be in this call.
    if not any(members) or not all(each.all_have(FIX.id) for each in members if each):
        return original(accelerator, parameters, max_norm, norm_type)
    accelerator.unscale_gradients()
    norm = shards.total_norm(members, float(norm_type))
    torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, norm)
    FIX.repaired("clipped by the norm of the whole gradient, rather than that of this rank's shard")
    return norm


@FIX.on(fsdp1_shards)
def _announce(unit: Any) -> None:
    from safe_modules._runtime.ranks import Ranks

    Ranks.of(unit.process_group).announce(FIX.id)
