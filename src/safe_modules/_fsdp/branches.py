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
    if not any(each.sharded_param.requires_grad for each in members) or not (groups := _groups(fix_id, unit)):
        return []
    is_missing = [
        each.unsharded_param.grad is None
        and each.unsharded_accumulated_grad is None
        and each.unsharded_param.requires_grad
        for each in members
    ]
    with unit.device_handle.stream(unit.comm_ctx.reduce_scatter_stream):  # The backward pass does not wait for it.
        if any(is_missing):
            flags = torch.tensor([not each for each in is_missing], dtype=torch.uint8, device=unit.device)
        else:
            flags = torch.ones(len(members), dtype=torch.uint8, device=unit.device)
        for group in groups:
            dist.all_reduce(flags, dist.ReduceOp.MAX, group)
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


def _groups(fix_id: str, unit: Any) -> list[Any]:
    """Those on which the unit is about to reduce."""
    groups = []
    shards = getattr(unit.mesh_info, "shard_process_group", None)
    if shards is not None and peers.all_have(fix_id, Ranks.of(shards), unit.device):
        groups.append(unit._reduce_scatter_process_group)
    replicas = getattr(unit.mesh_info, "replicate_process_group", None)
    if replicas is not None and unit.all_reduce_grads:
        ranks = Ranks.of(replicas)
        if ranks.has_peers and ranks.all_have(fix_id):  # Replicas do not meet in a forward.
            groups.append(replicas)
    return groups
