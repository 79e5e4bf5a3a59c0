"""The sum that HSDP keeps between micro-batches under `set_requires_all_reduce(False)`, before torch 2.15.

It is a flat buffer, to which each later micro-batch's shards are added by position. So a parameter that is in it must
be in every later reduction, and one that comes later needs a place in it.
"""

from __future__ import annotations

from typing import Any

import torch

from safe_modules._runtime.state import Slot

_packed: Slot[list[int]] = Slot("packed")
"""For each unit: the places, among its parameters, of those that the buffer holds."""


def waiting(unit: Any) -> list[Any]:
    """The parameters whose gradients wait in the buffer for the all-reduce."""
    places = (_packed.get(unit) or []) if unit._partial_reduce_output is not None else []
    return [unit.fsdp_params[place] for place in places]


def make_room(unit: Any, reduced: list[Any]) -> bool:
    """Before FSDP2 reduces those parameters' gradients. Returns whether the buffer had to change."""
    held, ids = waiting(unit), set(map(id, reduced))
    _packed.set(unit, [place for place, each in enumerate(unit.fsdp_params) if id(each) in ids])
    if not held or list(map(id, held)) == list(map(id, reduced)):
        return False
    buffer = unit._partial_reduce_output
    parts = dict(zip(map(id, held), buffer.split([_size(each) for each in held]), strict=True))
    # FSDP2 allocates the buffer on this stream, and adds to it there.
    with unit.device_handle.stream(unit.comm_ctx.reduce_scatter_stream):
        in_order = [parts[id(each)] if id(each) in parts else buffer.new_zeros(_size(each)) for each in reduced]
        unit._partial_reduce_output = torch.cat(in_order)
    return True


def _size(parameter: Any) -> int:
    return parameter.padded_sharded_param_size.numel()
