"""Lets the `foreach` and fused kernels of torch's optimizers step plain parameters beside DTensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.distributed.tensor import DTensor

from safe_modules.engine.site import wrap_for_good


class _Key(tuple[Any, Any]):
    """A (device, dtype) that equals no other, since the optimizers unpack exactly those two from a dict's keys."""

    __hash__ = object.__hash__
    __eq__ = object.__eq__


def are_mixed(parameters: Sequence[Any]) -> bool:
    kinds = {issubclass(kind, DTensor) for kind in set(map(type, parameters))}
    return len(kinds) > 1 and not DTensor._op_dispatcher._allow_implicit_replication


def group_apart(stock_groups: dict[Any, Any]) -> dict[Any, Any]:
    """torch's groups for one kernel call each, split again by whether the parameter is a DTensor.

    The first list holds the parameters. Each other one has an entry for each of them, or is empty.
    """
    groups = {}
    for key, (lists, indices) in stock_groups.items():
        for is_sharded in (False, True):
            if places := [n for n, parameter in enumerate(lists[0]) if isinstance(parameter, DTensor) == is_sharded]:
                *chosen, chosen_indices = ([each[n] for n in places] if each else [] for each in (*lists, indices))
                groups[_Key(key)] = chosen, chosen_indices
    return groups


@functools.cache
def allow_mixed_parameters() -> None:
    """For the drop-in, for good. It changes only the calls that torch would refuse."""
    wrap_for_good("torch.optim.optimizer", "Optimizer._group_tensors_by_device_and_dtype", _group_tensors)


def _group_tensors(original: Callable[..., Any], /, tensorlistlist: Any, *args: Any, **kwargs: Any) -> Any:
    groups = original(tensorlistlist, *args, **kwargs)
    return group_apart(groups) if not torch.compiler.is_compiling() and are_mixed(tensorlistlist[0]) else groups
