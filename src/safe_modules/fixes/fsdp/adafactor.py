"""Adafactor on sharded DTensors, in torch and in transformers.

Its means and norms span the shards, and DTensor either refuses them or gives each rank its own part. So the library's
own step runs on one whole parameter at a time. Its state is a few vectors, which every rank can keep.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names

_DTENSOR = "torch.distributed.tensor._api"
_IMPLICIT_REPLICATION = (
    Names(_DTENSOR, "DTensor", "_op_dispatcher"),
    Names("torch.distributed.tensor._dispatch", "OpDispatcher", "_allow_implicit_replication"),
)
_REMEDY = "Gather one parameter and its gradient at a time, step on them whole, and keep this rank's shard."
_REPAIR = "ran Adafactor's step on whole parameters, since its means and norms span the shards"

TORCH = Fix(
    id="torch.fsdp2-adafactor",
    kinds=("repairs",),
    added_in="0.3.0",
    changes_results=True,
    acts_together=True,
    symptom="Under FSDP2, torch's Adafactor raises at its first step, or in older releases silently steps wrongly.",
    cause="It squares norms in place and reads them with item() while each rank has only its shard's part of them.",
    remedy=_REMEDY,
    log_lines=("_adafactor.py\nin-place operations that require placement changes are not supported",),
)

TRANSFORMERS = Fix(
    id="transformers.fsdp2-adafactor",
    kinds=("repairs",),
    added_in="0.3.0",
    acts_together=True,
    symptom='Under FSDP2, optim="adafactor" raises "got mixed torch.Tensor and DTensor" at its first step.',
    cause="It keeps the means of rows and columns in plain tensors, and adds the gradient's DTensors to them.",
    remedy=_REMEDY,
    log_lines=("exp_avg_sq_row.mul_(\ngot mixed torch.Tensor and DTensor",),
    relies_on=_IMPLICIT_REPLICATION,
)


def _is_dtensor(tensor: Any) -> bool:
    return isinstance(tensor, getattr(sys.modules.get(_DTENSOR), "DTensor", ()))


def _is_split(tensor: Any) -> bool:
    places = enumerate(tensor.placements) if _is_dtensor(tensor) else ()
    return any(not place.is_replicate() and tensor.device_mesh.size(dim) > 1 for dim, place in places)


def _whole(tensor: Any) -> Any:
    """With CPU offloading the shards are on the host, where NCCL cannot gather them."""
    return tensor.detach().to(tensor.device_mesh.device_type).full_tensor() if _is_dtensor(tensor) else tensor


def _keep_own_shard(tensor: Any, whole: Any) -> None:
    from torch.distributed.tensor import distribute_tensor

    if _is_dtensor(tensor):
        tensor.copy_(distribute_tensor(whole, tensor.device_mesh, tensor.placements, src_data_rank=None))


@TORCH.wraps("torch.optim._adafactor", "adafactor", "params", "grads", "row_vars", "col_vars", "variances")
def _torch_steps(original: Callable[..., Any], /, *lists: Any, **settings: Any) -> Any:
    """`Adafactor.step` passes six lists, with one entry for each parameter, and all else by name."""
    if len(lists) != 6 or not any(map(_is_split, lists[0])):
        return original(*lists, **settings)
    for tensors in zip(*lists, strict=True):
        wholes = list(map(_whole, tensors))
        original(*([each] for each in wholes), **settings)
        for tensor, whole in zip(tensors, wholes, strict=True):
            if tensor is not tensors[1]:  # The gradient is only read.
                _keep_own_shard(tensor, whole)
    return TORCH.repaired(_REPAIR)


@TRANSFORMERS.wraps("transformers.optimization", "Adafactor.step", "self", "closure")
def _transformers_steps(
    original: Callable[..., Any], optimizer: Any, /, closure: Any = None, *args: Any, **kwargs: Any
) -> Any:
    import torch

    groups, states = optimizer.param_groups, optimizer.state
    has_factors = any(_is_dtensor(each) and each.dim() > 1 for group in groups for each in group["params"])
    # Where an optimizer was built before `patch_all()`, the step's hooks are inside `original`, and must run only once.
    if not has_factors or getattr(original, "hooked", False):
        return original(optimizer, closure, *args, **kwargs)
    if sys.modules[_DTENSOR].DTensor._op_dispatcher._allow_implicit_replication:  # The script's way past the error.
        return original(optimizer, closure, *args, **kwargs)
    with torch.no_grad():  # As in the library's step, also for the closure.
        loss = None if closure is None else closure()
        for group in groups:
            for parameter in (each for each in group["params"] if each.grad is not None):
                whole = _whole(parameter)
                whole.grad = _whole(parameter.grad)
                with (
                    shadowed(optimizer, "param_groups", [group | {"params": [whole]}]),
                    shadowed(optimizer, "state", {whole: states[parameter]}),
                ):
                    original(optimizer, None, *args, **kwargs)
                _keep_own_shard(parameter, whole)
    TRANSFORMERS.repaired(_REPAIR)
    return loss
