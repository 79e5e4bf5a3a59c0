"""Which part of which named parameter this rank holds, under FSDP1, FSDP2 or neither."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.nn.parallel import DistributedDataParallel

_WRAPPER_ATTRIBUTES = {"_fsdp_wrapped_module", "_checkpoint_wrapped_module", "_orig_mod"}


class Span(NamedTuple):
    """Elements `start` to `stop` of a flattened parameter lie at `offset` in the flat tensor that FSDP1 optimizes."""

    start: int
    stop: int
    offset: int


class Part(NamedTuple):
    """A parameter of the unwrapped model, within one that the optimizer sees."""

    names: tuple[str, ...]
    """Several if it is tied."""

    shape: torch.Size

    span: Span | None
    """`None` unless FSDP1 flattened it; a DTensor knows its own layout."""


def plain_name(name: str) -> str:
    """A name without the wrappers, some of which FSDP1 leaves in a checkpoint and FSDP2 does not."""
    return ".".join(piece for piece in name.split(".") if piece not in _WRAPPER_ATTRIBUTES)


def parts_by_parameter(model: nn.Module) -> dict[Tensor, list[Part]]:
    """One part for each parameter, or many for the flat parameter of FSDP1 with `use_orig_params=False`."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, DistributedDataParallel):
        model = model.module
    for module in model.modules():
        if isinstance(module, FSDPModule):
            module.reshard()  # After a forward with no backward, the root still shows its gathered parameters.
    names: dict[Tensor, tuple[str, ...]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[parameter] = (*names.get(parameter, ()), plain_name(name))
    parts = {parameter: [Part(aliases, parameter.shape, None)] for parameter, aliases in names.items()}
    for prefix, module in model.named_modules():
        flat: Any = module._flat_param if isinstance(module, FullyShardedDataParallel) else None
        if flat is None:
            continue
        if any(extension is not None for extension in flat._param_extensions):
            raise ValueError(f"cannot restore an optimizer for FSDP1 over tensor parallelism ({prefix or 'the root'})")
        members = []
        for name, shape, shard in zip(flat._fqns, flat._shapes, flat._shard_param_infos, strict=True):
            span = Span(0, 0, 0)
            if shard.in_shard:
                offset = shard.offset_in_shard if flat._params is None else 0
                span = Span(shard.intra_param_start_idx, shard.intra_param_end_idx + 1, offset)
            members.append(Part((plain_name(f"{prefix}.{name}".lstrip(".")),), shape, span))
        if flat._params is None:
            parts[flat] = members
        else:
            for parameter, part in zip(flat._params, members, strict=True):
                parts[parameter] = [part._replace(names=part.names + names.get(parameter, ()))]
    return parts


def boxes(shape: tuple[int, ...], start: int, stop: int) -> Iterator[tuple[tuple[int, ...], tuple[int, ...]]]:
    """Cover elements `start` to `stop` of a flattened tensor, in order, with boxes given as (offsets, sizes)."""
    if start < stop and not shape:
        yield (), ()
        return
    row_size = math.prod(shape[1:])
    while start < stop:
        row, column = divmod(start, row_size)
        whole_rows = 0 if column else (stop - start) // row_size
        if whole_rows:
            yield (row, *[0] * len(shape[1:])), (whole_rows, *shape[1:])
            start += whole_rows * row_size
        else:
            count = min(row_size - column, stop - start)
            for offsets, sizes in boxes(shape[1:], column, column + count):
                yield (row, *offsets), (1, *sizes)
            start += count
