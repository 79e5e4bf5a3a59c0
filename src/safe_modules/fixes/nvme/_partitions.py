"""Reads and writes a ZeRO-3 partition that lives on NVMe, where `ds_tensor` is only a one-element stand-in."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor


def lives_on_disk(parameter: Any) -> bool:
    return getattr(getattr(parameter, "ds_tensor", None), "final_location", None) == "nvme"


def _is_swapped_out(parameter: Any) -> bool:
    return lives_on_disk(parameter) and parameter.ds_tensor.status.name == "NOT_AVAILABLE"


def drop_prefetched(parameters: Iterable[Any]) -> int:
    """Make the file the only copy of each partition. Returns how many had a second, in a swap buffer."""
    buffered = [p for p in parameters if lives_on_disk(p) and not _is_swapped_out(p)]
    for parameter in buffered:
        parameter.nvme_swapper.synchronize_reads()
        parameter.nvme_swapper.remove_partition_and_release_buffers([parameter])
    return len(buffered)


def _swap_in(parameter: Any) -> None:
    parameter.nvme_swapper.synchronize_reads()
    if _is_swapped_out(parameter):
        parameter.nvme_swapper.swap_in([parameter], async_op=False)


def read(parameter: Any) -> Tensor:
    _swap_in(parameter)
    partition = parameter.ds_tensor.detach().to("cpu", copy=True)
    drop_prefetched([parameter])
    return partition


def write(parameter: Any, partition: Tensor) -> None:
    _swap_in(parameter)
    parameter.ds_tensor.data.copy_(partition)
    parameter.nvme_swapper.swap_out_and_release([parameter])


@contextlib.contextmanager
def at_true_size(parameters: Iterable[Any]) -> Iterator[bool]:
    """For code that asks a stand-in for its size. Yields whether there are any."""
    stand_ins = [(p.ds_tensor, p.ds_tensor.data) for p in parameters if lives_on_disk(p) and not p.ds_tensor.dim()]
    for tensor, data in stand_ins:
        tensor.data = data.expand(tensor.ds_numel)
    try:
        yield bool(stand_ins)
    finally:
        for tensor, data in stand_ins:
            tensor.data = data


@contextlib.contextmanager
def hiding_groups_on_disk(optimizer: Any) -> Iterator[list[int]]:
    """Sub-groups on disk have no buffer in memory. Within the block they have one that discards what it is given."""
    flat, partitions = optimizer.fp16_partitioned_groups_flat, optimizer.fp16_partitioned_groups
    hidden = {number: partitions[number] for number, buffer in enumerate(flat) if buffer is None}
    for number in hidden:
        flat[number] = torch.empty(optimizer.fp16_partitioned_groups_flat_numel[number], device="meta")
        partitions[number] = []
    try:
        yield list(hidden)
    finally:
        for number, members in hidden.items():
            flat[number], partitions[number] = None, members
