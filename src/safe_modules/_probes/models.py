"""Which weights a rank holds, and on which other ranks a library keeps copies of them."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch.distributed as dist
from torch import nn

from safe_modules._runtime import job

DDP = "torch.nn.parallel.distributed.DistributedDataParallel"
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel.FullyShardedDataParallel"
FSDP2 = "torch.distributed.fsdp._fully_shard._fully_shard.FSDPModule"
ENGINE = "deepspeed.runtime.engine.DeepSpeedEngine"
_WRAPPERS = {
    DDP: "module",
    ENGINE: "module",
    FSDP1: "_fsdp_wrapped_module",
    "torch._dynamo.eval_frame.OptimizedModule": "_orig_mod",
    "torch.distributed.algorithms._checkpoint.checkpoint_wrapper.ActivationWrapper": "_checkpoint_wrapped_module",
}

Ranks = tuple[int, ...]


def is_a(value: object, path: str) -> bool:
    """Without importing the class."""
    module, _, name = path.rpartition(".")
    return isinstance(value, getattr(sys.modules.get(module), name, ()))


def is_dtensor(tensor: object) -> bool:
    return is_a(tensor, "torch.distributed.tensor.DTensor")


def unwrapped(module: nn.Module) -> nn.Module:
    inner = next((module._modules[name] for path, name in _WRAPPERS.items() if is_a(module, path)), None)
    return module if inner is None else unwrapped(inner)


def prefixed_modules(module: nn.Module, prefix: str = "", *, by_name: bool = False) -> Iterator[tuple[str, nn.Module]]:
    """Each with what goes before its parameters' names. The libraries' wrappers add nothing to that.

    `by_name` gives a module that has two names the same one on ranks that have registered them in another order.
    """
    seen, pending = set(), [(prefix, module)]
    while pending:
        prefix, module = pending.pop()
        if id(module) not in seen:
            seen.add(id(module))
            yield prefix, module
            is_wrapper = unwrapped(module) is not module
            children = [(name, child) for name, child in module._modules.items() if child is not None]
            children = sorted(children, key=lambda each: each[0]) if by_name else children
            pending += [(prefix if is_wrapper else f"{prefix}{name}.", child) for name, child in reversed(children)]


def ranks_of(group: Any) -> Ranks:
    return tuple(sorted(dist.get_process_group_ranks(group or dist.group.WORLD)))


def alone() -> Ranks:
    return (job.place().rank or 0,)


def compact(ranks: Sequence[int]) -> range | Ranks:
    """In order. Most groups are a range, which takes the same room at any size."""
    ranks = sorted(ranks)
    spaced = range(ranks[0], ranks[-1] + 1, ranks[1] - ranks[0] if len(ranks) > 1 else 1)
    return spaced if list(spaced) == ranks else tuple(ranks)


def collective_count(group: Any) -> int | None:
    """How many this rank has made in the group. gloo counts sends and receives too, and some back ends nothing."""
    try:
        return int(group._get_sequence_number_for_group())
    except RuntimeError:
        return None


def along(mesh: Any, dimensions: Sequence[int]) -> Ranks:
    """The ranks that differ from this one only in these dimensions."""
    index = tuple(slice(None) if each in dimensions else at for each, at in enumerate(mesh.get_coordinate()))
    return tuple(sorted(mesh.mesh[index].flatten().tolist()))


def replicated_dimensions(placements: Sequence[Any]) -> list[int]:
    return [position for position, placement in enumerate(placements) if placement.is_replicate()]


def replica_group(wrapper: Any) -> Any:
    """Of DDP, a DeepSpeed engine or an FSDP1 unit. `None` if the unit has no copies."""
    if not is_a(wrapper, FSDP1):
        return wrapper.process_group if is_a(wrapper, DDP) else wrapper.seq_data_parallel_group
    across = getattr(wrapper, "_inter_node_pg", None)
    return wrapper.process_group if across is None and not wrapper._handle.uses_sharded_strategy else across


def averaged_by(wrapper: Any) -> Iterator[tuple[nn.Module, str]]:
    """The parameters of DDP or a DeepSpeed engine, without the experts' and those that DDP was told to ignore."""
    ignored = wrapper.parameters_to_ignore if is_a(wrapper, DDP) else ()
    for prefix, module in wrapper.module.named_modules():
        for name, tensor in module._parameters.items():
            is_ignored = f"{prefix}.{name}".lstrip(".") in ignored or f".{name}" in ignored
            if tensor is not None and getattr(tensor, "allreduce", True) and not is_ignored:
                yield module, name


def parameters_of(optimizer: Any) -> list[Any]:
    return [each for group in optimizer.param_groups for each in group["params"]]


def fsdp2_places(parameter: Any) -> Iterator[tuple[nn.Module, str]]:
    """The modules that hold an `FSDPParam`, each with its name there."""
    info = parameter._module_info
    return zip([info.module, *info.shared_modules], [info.param_name, *info.shared_param_names], strict=True)


def zero3_share(tensor: Any) -> tuple[int, int]:
    """Where this rank's elements of a ZeRO-3 parameter start and stop. Its partition may have padding after them."""
    start = dist.get_rank(tensor.ds_process_group) * tensor.ds_tensor.ds_numel
    return min(start, tensor.ds_numel), min(start + tensor.ds_tensor.ds_numel, tensor.ds_numel)


class Fsdp1Share(NamedTuple):
    module: nn.Module
    name: str

    elements: slice
    """Of the flattened parameter."""

    window: slice
    """Where they lie in this rank's shard of the flat parameter."""


def fsdp1_shard(flat: Any) -> Any:
    return getattr(flat, "_local_shard", flat).detach()


def fsdp1_shares(flat: Any) -> Iterator[Fsdp1Share]:
    """One for each parameter in the flat one, in its order."""
    for owner, at in zip(flat._param_infos, flat._shard_param_infos, strict=True):
        elements = window = slice(0, 0)
        if at.in_shard:
            elements = slice(at.intra_param_start_idx, at.intra_param_end_idx + 1)
            window = slice(at.offset_in_shard, at.offset_in_shard + at.numel_in_shard)
        yield Fsdp1Share(owner.module, owner.param_name, elements, window)
