"""Makes the ranks of an FSDP2 unit reduce the same parameters' gradients: those that any of them has.

FSDP2 packs the gradients that a rank has, end to end. Before it does, the ranks all-reduce a flag for each parameter.
A rank that has all its gradients knows the answer, so it does not read it, and its host does not wait for the device.
Where the ranks agree, FSDP2 then packs what it always did, and a parameter that nobody used keeps `grad=None`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.fixes.fsdp import _partial_sums, _peers

_last_task: Slot[int] = Slot("last_task")


def announce(fix_id: str, unit: Any) -> None:
    for name in ("shard_process_group", "replicate_process_group"):
        if (group := getattr(unit.mesh_info, name, None)) is not None:
            Ranks.of(group).announce(fix_id)


def fill_gaps(fix_id: str, unit: Any, is_restricted: bool) -> list[Any]:
    """Give zeros to the parameters that only other ranks have used, and return those.

    A backward `is_restricted` if it names its `inputs`, as `autograd.grad` does. If it gives the unit no gradient,
    FSDP2 reduces nothing, so one rank may make it alone.
    """
    members = [each for each in unit.fsdp_params if hasattr(each, "_unsharded_param")]
    if not any(each.sharded_param.requires_grad for each in members):
        return []
    # At the end of backward, torch 2.11 comes once more to a unit of several modules, after it has made that idle.
    task = torch._C._current_graph_task_id()
    is_repeated = _last_task.get(unit) == task and unit._training_state.name == "IDLE"
    _last_task.set(unit, task)
    is_here = [_has_gradient(unit, each) for each in members]
    is_missing = [each.unsharded_param.requires_grad and not here for each, here in zip(members, is_here, strict=True)]
    if not any(is_here) and (is_repeated or is_restricted or not any(is_missing)):
        return []
    is_anywhere = is_here if any(is_missing) else None
    if (shards := _shard_group(fix_id, unit)) is not None:
        is_anywhere = _any_rank(unit, is_anywhere, len(members), shards, unit.comm_ctx.reduce_scatter_stream)
    if is_anywhere is not None and (any(is_anywhere) or unit.all_reduce_grads):
        waiting = set(map(id, _partial_sums.waiting(unit)))
        is_anywhere = [used or id(each) in waiting for each, used in zip(members, is_anywhere, strict=True)]
    # A replica with no gradient reduces nothing, and the others may not be here.
    if (is_anywhere is None or any(is_anywhere)) and (replicas := _replica_group(fix_id, unit)) is not None:
        is_anywhere = _any_rank(unit, is_anywhere, len(members), replicas, unit.comm_ctx.all_reduce_stream)
    if is_anywhere is None:
        return []
    gaps = [each for each, missing, used in zip(members, is_missing, is_anywhere, strict=True) if missing and used]
    has_accumulated = any(each.unsharded_accumulated_grad is not None for each in members)
    for each in gaps:
        whole = each.unsharded_param
        # From torch 2.15 a gradient may be wider than its parameter, and FSDP2 casts each as it packs them.
        whole.grad = torch.zeros_like(whole, dtype=getattr(whole, "grad_dtype", None))
        if has_accumulated and hasattr(each, "to_accumulated_grad_if_needed"):
            each.to_accumulated_grad_if_needed()
    return gaps


def align_partial_sum(unit: Any) -> bool:
    """After `fill_gaps`. Returns whether earlier micro-batches had left gradients of other parameters."""
    if hasattr(unit, "_get_partial_reduce_grad") or (unit.all_reduce_grads and unit._partial_reduce_output is None):
        return False
    reduced = [each for each in unit.fsdp_params if hasattr(each, "_unsharded_param") and _has_gradient(unit, each)]
    return bool(reduced) and _partial_sums.make_room(unit, reduced)


def _has_gradient(unit: Any, parameter: Any) -> bool:
    """From torch 2.15, FSDP2 also reduces one that an earlier micro-batch has left waiting for the all-reduce."""
    if parameter.unsharded_param.grad is not None or parameter.unsharded_accumulated_grad is not None:
        return True
    return hasattr(unit, "_get_partial_reduce_grad") and unit._get_partial_reduce_grad(parameter) is not None


def _any_rank(unit: Any, flags: list[bool] | None, count: int, group: Any, stream: Any) -> list[bool] | None:
    """The flags that any rank of the group has set. `None` stands for all, and then the result is not waited for.

    `stream` is the one on which FSDP2 itself uses that group. NCCL runs a group's collectives in order, so on another
    stream this would hold up what is queued there until FSDP2's previous collective had finished.
    """
    # The last step's gradients came from this stream's pool, and the optimizer may not have read them yet.
    stream.wait_stream(unit.device_handle.current_stream())
    with unit.device_handle.stream(stream):
        if flags is None:
            tensor = torch.ones(count, dtype=torch.uint8, device=unit.device)
        else:
            tensor = torch.tensor(flags, dtype=torch.uint8, device=unit.device)
        dist.all_reduce(tensor, dist.ReduceOp.MAX, group)
        return None if flags is None else list(map(bool, tensor.tolist()))


def _shard_group(fix_id: str, unit: Any) -> Any:
    group = getattr(unit.mesh_info, "shard_process_group", None)
    is_usable = group is not None and _peers.all_have(fix_id, Ranks.of(group), unit.device)
    return unit._reduce_scatter_process_group if is_usable else None


def _replica_group(fix_id: str, unit: Any) -> Any:
    group = getattr(unit.mesh_info, "replicate_process_group", None)
    if group is None or not unit.all_reduce_grads:
        return None
    ranks = Ranks.of(group)
    return group if ranks.has_peers and ranks.all_have(fix_id) else None  # Replicas do not meet in a forward.
