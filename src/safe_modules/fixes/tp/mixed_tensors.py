"""torch's `foreach` kernels refuse a list that holds both plain tensors and DTensors."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import GeneratorType
from typing import Any

from safe_modules._runtime.events import is_being_traced, is_imported, no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import ONLY_READS_A_NORM

CLIP = Fix(
    id="torch.clip-mixed-gradients",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="clip_grad_norm_ on a tensor-parallel model raises 'got mixed torch.Tensor and DTensor'.",
    cause="It puts all gradients through one operator, which takes no plain tensors beside DTensors, nor two meshes.",
    remedy="Take each mesh's norm apart, combine them, and scale every gradient by the result.",
    links=("https://github.com/pytorch/pytorch/issues/180346", "https://github.com/pytorch/pytorch/issues/121020"),
    log_lines=("_norm... got mixed torch.Tensor and DTensor", "aten.stack... got mixed torch.Tensor and DTensor"),
    relies_on=(Names("torch.distributed.tensor._api", "DTensor._op_dispatcher", "_allow_implicit_replication"),),
)


_PARAMETERS = ("parameters", "max_norm", "norm_type", "error_if_nonfinite", "foreach")


@CLIP.wraps("torch.nn.utils.clip_grad", "clip_grad_norm_", *_PARAMETERS)
def _clip_grad_norm(original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    import torch

    if isinstance(parameters, torch.Tensor) or not is_imported("torch.distributed.tensor"):
        return original(parameters, *args, **kwargs)
    with no_way_back():  # An iterator cannot be read again.
        listed = list(parameters)
        is_known_call = len(args) < len(_PARAMETERS) and kwargs.keys() <= set(_PARAMETERS)
        if is_known_call and (groups := _unmixable(listed, args[0] if args else kwargs.get("max_norm", 0))):
            from safe_modules.nn._tp.clipping import clip_groups

            CLIP.repaired("clipped gradients that are on several meshes, or on none, by their joint norm")
            return clip_groups(groups, *args, **kwargs)
    exhausted = not listed and isinstance(parameters, GeneratorType)  # torch warns of these.
    return original(parameters if exhausted else listed, *args, **kwargs)


def _unmixable(parameters: list[Any], max_norm: float) -> Any:
    # With plain tensors alone stock does not communicate, so one rank may read their norm by itself.
    may_have_plain_shards = is_imported("safe_modules.nn._tp.gathered") and max_norm < ONLY_READS_A_NORM
    if not may_have_plain_shards and not any(hasattr(parameter, "device_mesh") for parameter in parameters):
        return None
    from safe_modules.nn._tp.clipping import groups_that_stock_cannot_mix

    return groups_that_stock_cannot_mix(parameters)


FOREACH = Fix(
    id="torch.foreach-mixed-parameters",
    kinds=("repairs",),
    added_in="0.2.0",
    symptom="On a GPU, an optimizer's step on a tensor-parallel model raises 'got mixed torch.Tensor and DTensor'.",
    cause="The foreach and fused kernels get all parameters of one device and dtype in one call, sharded or not.",
    remedy="Make one call for the DTensors and one for the rest.",
    links=("https://github.com/pytorch/pytorch/issues/183207",),
    log_lines=(
        "aten._foreach_... got mixed torch.Tensor and DTensor && !aten._foreach_norm",
        "aten._fused_... got mixed torch.Tensor",
    ),
    relies_on=(Names("torch.distributed.tensor._api", "DTensor._op_dispatcher", "_allow_implicit_replication"),),
)


@FOREACH.wraps("torch.optim.optimizer", "Optimizer._group_tensors_by_device_and_dtype", "tensorlistlist")
def _group_tensors(original: Callable[..., Any], /, tensorlistlist: Any, *args: Any, **kwargs: Any) -> Any:
    groups = original(tensorlistlist, *args, **kwargs)
    if not is_being_traced() and "torch.distributed.tensor" in sys.modules:
        from safe_modules.nn._tp.optimizers import are_mixed, group_apart

        if any(are_mixed(lists[0]) for lists, _ in groups.values()):
            FOREACH.repaired("stepped plain parameters and DTensors in separate kernel calls")
            return group_apart(groups)
    return groups
