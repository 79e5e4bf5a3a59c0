"""Prepares an optimizer's state dict, keyed by parameter names, for torch's `set_optimizer_state_dict`."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Optimizer

from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.resume._templates import Path, lookup


def _members(optimizer: Optimizer, names: Mapping[Any, Any], state_dict: Any) -> Iterator[tuple[str, Tensor, Any, Any]]:
    """The name, parameter, live group and saved group of each parameter that the state dict lists."""
    saved_groups = {name: group for group in state_dict["param_groups"] for name in group["params"]}
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            for name in names.get(parameter, ()):
                if name in saved_groups:
                    yield name, parameter, group, saved_groups[name]


def idle_and_frozen(optimizer: Optimizer, names: Mapping[Any, Any], state_dict: Any) -> tuple[list[str], list[str]]:
    """The parameters that train but were saved without state, and those that have state but no longer train."""
    idle, frozen = [], []
    for name, parameter, _, _ in _members(optimizer, names, state_dict):
        if parameter.requires_grad and name not in state_dict["state"]:
            idle.append(name)
        elif not parameter.requires_grad and state_dict["state"].get(name):
            frozen.append(name)
    return idle, frozen


def torch_can_shard(optimizers: Iterable[Optimizer], names: Mapping[Any, Any], state_dict: Any) -> bool:
    """torch shards a full state dict by filling the optimizer's own, so the two must have the same entries."""
    if not state_dict or "state" not in state_dict or any(isinstance(key, int) for key in state_dict["state"]):
        return True  # Not keyed by name, and so not for us to shard.
    for optimizer in optimizers:
        if not any(optimizer.state.values()):
            return False
        for name, parameter, group, saved_group in _members(optimizer, names, state_dict):
            live, saved = optimizer.state.get(parameter, {}), state_dict["state"].get(name, {})
            if live.keys() != saved.keys() or saved_group.keys() - group.keys():
                return False
            if saved and not parameter.requires_grad:
                return False
    return True


class _Outline(NamedTuple):
    """Stands for a tensor that is sent on its own, so that a rank holds only one whole at a time."""

    shape: torch.Size
    dtype: torch.dtype


def _map(function: Any, tree: Any, place: Path = ()) -> Any:
    if isinstance(tree, dict):
        return {key: _map(function, value, (*place, key)) for key, value in tree.items()}
    if type(tree) in (list, tuple):
        return type(tree)(_map(function, value, (*place, position)) for position, value in enumerate(tree))
    return function(tree, place)


def _outline(value: Any, place: Path) -> Any:
    if not isinstance(value, Tensor):
        return value
    return _Outline(value.shape, value.dtype) if value.dim() else value.cpu()


def shard(optimizers: Iterable[Optimizer], names: Mapping[Any, Any], state_dict: Any, *, from_rank0: bool) -> Any:
    """This rank's share of a full state dict, or `None` on every rank if torch can be left to make it."""
    has_it = not from_rank0 or dist.get_rank() == 0
    outline = None
    if has_it and not torch_can_shard(optimizers, names, state_dict):
        outline = _map(_outline, state_dict)
    if from_rank0:
        outline = Ranks.of().from_first(outline)
    if outline is None:
        return None
    live = {parameter: state for optimizer in optimizers for parameter, state in optimizer.state.items()}

    def receive(value: Any, place: Path) -> Any:
        if not isinstance(value, _Outline):
            return value
        parameter: Any = names.get(place[1]) if place[0] == "state" else None
        device = dist.distributed_c10d._get_object_coll_device() if from_rank0 else None
        if has_it:
            whole = lookup(state_dict, place).detach().to(device).contiguous()
        else:
            whole = torch.empty(value.shape, dtype=value.dtype, device=device)
        if from_rank0:
            dist.broadcast(whole, src=0)
        layouts = (lookup(live.get(parameter), place[2:]), parameter)
        layout = next((x for x in layouts if isinstance(x, Tensor) and x.shape == whole.shape), None)
        if not isinstance(layout, DTensor):
            return whole.clone() if has_it else whole
        # The clone lets go of the whole tensor, of which the shard is a view.
        return distribute_tensor(whole, layout.device_mesh, layout.placements, src_data_rank=None).clone()

    return _map(receive, outline)
