"""FSDP1's shards are plain tensors. This knows them, and does over all ranks what torch does with one rank's."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.state import Slot
from safe_modules.fixes.fsdp import _peers

_holders: Slot[list[range]] = Slot("holders")
"""For each unit with shards, and each of its parameters: the ranks that hold a part of it."""


class Sharding(NamedTuple):
    group: Any
    device: torch.device

    def all_have(self, fix_id: str) -> bool:
        return _peers.all_have(fix_id, Ranks.of(self.group), self.device)


def watch(unit: Any) -> bool:
    """Returns whether the unit has shards."""
    handle = unit._handle
    if handle is None or not handle.uses_sharded_strategy or not Ranks.of(unit.process_group).has_peers:
        return False
    flat, size = handle.flat_param, handle.flat_param.numel()
    offsets = zip(handle._get_flat_param_offsets(), flat._is_padding_mask, strict=True)
    spans = [range(first // size, last // size + 1) for (first, last), is_padding in offsets if not is_padding]
    _holders.set(unit, spans if flat._params else [range(unit.process_group.size())])
    return True


def holders(parameters: Iterable[Tensor]) -> list[range]:
    """For each that is sharded, the ranks that hold a part of it. Every rank knows this of the others."""
    known: dict[int, range] = {}
    for unit, spans in _holders.items():
        known.update(zip(map(id, _members(unit)), spans, strict=True))
    return [known[id(each)] for each in parameters if id(each) in known]


def involve_every_rank(parameters: Iterable[Tensor], sharding: Sharding) -> bool:
    """Whether every rank holds a part of those that are trained. All ranks get the same answer, with no collective.

    A rank that holds none has no gradient, so a script may leave it out of a call. A script may also give each rank
    only the parameters of which it holds a part. Such lists differ, and all that they are sure to have in common is a
    parameter that spans every rank.
    """
    spans, size = holders(each for each in parameters if each.requires_grad), sharding.group.size()
    if not spans or max(span.start for span in spans) < min(span.stop for span in spans):  # One rank has some of each.
        return range(size) in spans
    reach = 0
    for span in sorted(spans, key=lambda span: span.start):
        reach = max(reach, span.stop) if span.start <= reach else reach
    return reach >= size


def _members(unit: Any) -> list[Tensor]:
    return unit._handle.flat_param._params or [unit._handle.flat_param]


def by_sharding(parameters: Iterable[Tensor]) -> dict[Sharding | None, list[Tensor]]:
    """In the order of `parameters`, and so alike on all ranks. Those that are whole come under `None`."""
    shardings: dict[int, Sharding] = {}
    for unit, _ in _holders.items():
        if unit.training_state.name != "SUMMON_FULL_PARAMS":
            shardings.update(dict.fromkeys(map(id, _members(unit)), Sharding(unit.process_group, unit.compute_device)))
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
