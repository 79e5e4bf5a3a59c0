"""FSDP1's shards are plain tensors. This knows them, and does over all ranks what torch does with one rank's."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules._fsdp import peers
from safe_modules._runtime.ranks import Ranks

_units: weakref.WeakSet[Any] = weakref.WeakSet()


class Sharding(NamedTuple):
    group: Any
    device: torch.device

    def all_have(self, fix_id: str) -> bool:
        return peers.all_have(fix_id, Ranks.of(self.group), self.device)


def watch(unit: Any) -> bool:
    """Returns whether the unit has shards."""
    handle = unit._handle
    if handle is None or not handle.uses_sharded_strategy or not Ranks.of(unit.process_group).has_peers:
        return False
    _units.add(unit)
    return True


def by_sharding(parameters: Iterable[Tensor]) -> dict[Sharding | None, list[Tensor]]:
    """In the order of `parameters`, and so alike on all ranks. Those that are whole come under `None`."""
    shardings: dict[int, Sharding] = {}
    for unit in list(_units):
        if unit.training_state.name != "SUMMON_FULL_PARAMS":
            flat, sharding = unit._handle.flat_param, Sharding(unit.process_group, unit.compute_device)
            shardings.update(dict.fromkeys(map(id, flat._params or [flat]), sharding))
    found: dict[Sharding | None, list[Tensor]] = {}
    for parameter in parameters:
        found.setdefault(shardings.get(id(parameter)), []).append(parameter)
    return found


@torch.no_grad()
def total_norm(parameters: dict[Sharding | None, list[Tensor]], order: float) -> Tensor:
    """Its all-reduce is the one that FSDP's own method makes, so that a rank which takes that path still fits."""
    device = next(sharding.device for sharding in parameters if sharding)
    powers = []
    for sharding, members in parameters.items():
        gradients = (each.grad for each in members if each.grad is not None and each.grad.numel())
        norms = [torch.zeros((), dtype=torch.float32, device=device), *(_norm(each, order) for each in gradients)]
        norm = _norm(torch.stack([each.to(device) for each in norms]), order)
        powers.append(norm if order == math.inf else norm**order)
        if sharding:
            dist.all_reduce(powers[-1], dist.ReduceOp.MAX if order == math.inf else dist.ReduceOp.SUM, sharding.group)
    return torch.stack(powers).max() if order == math.inf else torch.stack(powers).sum() ** (1 / order)


def _norm(tensor: Tensor, order: float) -> Tensor:
    return torch.linalg.vector_norm(tensor, order, dtype=torch.promote_types(tensor.dtype, torch.float32)).float()


def share_overflow(found: dict[torch.device, Tensor], shardings: list[Sharding]) -> Tensor:
    """Make a scaler's findings those of all ranks. Returns whether only others found one, without waiting for it."""
    device = shardings[0].device
    flags = torch.zeros(2, dtype=torch.float32, device=device)
    overflowed, has_gradients = flags
    for each in found.values():
        overflowed += each.reshape(()).to(device)
    has_gradients += bool(found)
    was_finite = overflowed == 0
    for sharding in shardings:
        dist.all_reduce(flags, dist.ReduceOp.MAX, sharding.group)
    if found or has_gradients:  # Where no rank has a gradient, the scaler's own error stands.
        found.clear()
        found[device] = overflowed.clamp(max=1)
    return was_finite & (overflowed != 0)
