"""Makes the ranks of an FSDP2 unit reduce the same parameters' gradients: those that any of them has.

FSDP2 packs the gradients that a rank has, end to end. Before it does, the ranks all-reduce a flag for each parameter.
A rank that has all its gradients knows the answer, so it does not read it, and its host does not wait for the device.
Where the ranks agree, FSDP2 then packs what it always did, and a parameter that nobody used keeps `grad=None`.
"""

from __future__ import annotations

from typing import Any

import torch
import torch.distributed as dist

from safe_modules._fsdp import peers
from safe_modules._runtime.ranks import Ranks


def announce(fix_id: str, unit: Any) -> None:
    for name in ("shard_process_group", "replicate_process_group"):
        if (group := getattr(unit.mesh_info, name, None)) is not None:
            Ranks.of(group).announce(fix_id)


def fill_gaps(fix_id: str, unit: Any) -> list[Any]:
    """Give zeros to the parameters that only other ranks have used, and return those."""
    members = [each for each in unit.fsdp_params if hasattr(each, "_unsharded_param")]
    if not any(each.sharded_param.requires_grad for each in members):
        return []
    shards, replicas = _shard_group(fix_id, unit), _replica_group(fix_id, unit)
    if shards is None and replicas is None:
        return []
    is_here = [each.unsharded_param.grad is not None or each.unsharded_accumulated_grad is not None for each in members]
    is_missing = [each.unsharded_param.requires_grad and not here for each, here in zip(members, is_here, strict=True)]
    with unit.device_handle.stream(unit.comm_ctx.reduce_scatter_stream):  # The backward pass does not wait for it.
        if any(is_missing):
            flags = torch.tensor(is_here, dtype=torch.uint8, device=unit.device)
        else:
            flags = torch.ones(len(members), dtype=torch.uint8, device=unit.device)
        if shards is not None:
            dist.all_reduce(flags, dist.ReduceOp.MAX, shards)
        # A replica with no gradient, as after `autograd.grad`, reduces nothing, and the others may not be here.
        if replicas is not None and (any(is_here) or flags.any()):
            dist.all_reduce(flags, dist.ReduceOp.MAX, replicas)
        if not any(is_missing):
            return []
        gaps = [
            each for each, here, anywhere in zip(members, is_missing, flags.tolist(), strict=True) if here and anywhere
        ]
    has_accumulated = any(each.unsharded_accumulated_grad is not None for each in members)
    for each in gaps:
        each.unsharded_param.grad = torch.zeros_like(each.unsharded_param)
        if has_accumulated:
            each.to_accumulated_grad_if_needed()
    return gaps


def _shard_group(fix_id: str, unit: Any) -> Any:
    group = getattr(unit.mesh_info, "shard_process_group", None)
    is_usable = group is not None and peers.all_have(fix_id, Ranks.of(group), unit.device)
    return unit._reduce_scatter_process_group if is_usable else None


def _replica_group(fix_id: str, unit: Any) -> Any:
    group = getattr(unit.mesh_info, "replicate_process_group", None)
    if group is None or not unit.all_reduce_grads:
        return None
    ranks = Ranks.of(group)
    return group if ranks.has_peers and ranks.all_have(fix_id) else None  # Replicas do not meet in a forward.
