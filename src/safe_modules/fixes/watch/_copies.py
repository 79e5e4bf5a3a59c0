"""The weights that a library declares equal on several ranks."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch.distributed as dist

from safe_modules._probes import models
from safe_modules._probes.fingerprints import plain_values
from safe_modules.fixes.watch._weights import Weight, fsdp1_units, named_parameters

_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_AVERAGING_HOOKS = (f"{_HOOKS}.default_hooks", f"{_HOOKS}.powerSGD_hook")


class Copies(NamedTuple):
    """Weights that are the same on all these ranks."""

    library: str
    members: models.Ranks
    groups: list[Any]
    weights: list[Weight]

    @property
    def layers(self) -> tuple[tuple[str, Any], ...]:
        return tuple((name, values.shape) for name, values in self.weights)


def copies_in(owner: Any, reduced: set[int] | None) -> list[Copies]:
    """Of a wrapper, or an optimizer of DTensors. `reduced` has the ids of the parameters that DDP's reducer knows."""
    return [each for each in _declared(owner, reduced) if each.weights and len(each.members) > 1]


def _declared(owner: Any, reduced: set[int] | None) -> Iterator[Copies]:
    """None where the script has chosen something after which they may differ."""
    if models.is_a(owner, models.FSDP1):
        if all(unit._comm_hook is None for unit in fsdp1_units(owner)):
            yield from _in_fsdp1(owner)
    elif models.is_a(owner, models.ENGINE):
        yield from _in_wrapper(owner, None)
    elif not models.is_a(owner, models.DDP):
        yield from _in_dtensors(owner)
    # A rank that has joined early misses its optimizer's updates, and comes back with other momentum.
    elif not owner._join_config.enable and all(_averages(owner, *each) for each in getattr(owner, "_comm_hooks", ())):
        yield from _in_wrapper(owner, reduced)


def _averages(ddp: Any, hook: Any, state: Any) -> bool:
    is_torchs = getattr(hook, "__module__", None) in _AVERAGING_HOOKS and "." not in getattr(hook, "__qualname__", ".")
    group = getattr(state, "process_group", state)
    return is_torchs and any(group is each for each in (None, ddp.process_group, dist.group.WORLD))


def _in_wrapper(wrapper: Any, reduced: set[int] | None) -> Iterator[Copies]:
    averaged = {id(module._parameters[name]) for module, name in models.averaged_by(wrapper)}
    averaged &= averaged if reduced is None else reduced
    named = (each for each in named_parameters(wrapper) if id(each[1]) in averaged)
    pairs = ((name, plain_values(each)) for name, each in named if not hasattr(each, "ds_tensor"))
    weights = [Weight(name, values) for name, values in pairs if values is not None]
    group = models.replica_group(wrapper)
    yield Copies("DeepSpeed" if reduced is None else "DDP", models.ranks_of(group), [group], weights)


def _in_fsdp1(root: Any) -> Iterator[Copies]:
    prefixes = {id(module): prefix for prefix, module in models.prefixed_modules(root)}
    for group, units in itertools.groupby(fsdp1_units(root), models.replica_group):
        weights = []
        for flat in (unit._handle.flat_param for unit in units) if group is not None else ():
            shard = models.fsdp1_shard(flat)
            for share in models.fsdp1_shares(flat) if flat.requires_grad else ():
                if (values := plain_values(shard[share.window])) is not None:
                    weights.append(Weight(prefixes.get(id(share.module), "") + share.name, values))
        if weights:
            yield Copies("FSDP1", models.ranks_of(group), [group], weights)


def is_replicated(parameter: Any) -> bool:
    return models.is_dtensor(parameter) and bool(models.replicated_dimensions(parameter.placements))


def _in_dtensors(optimizer: Any) -> Iterator[Copies]:
    found: dict[tuple[int, ...], Copies] = {}
    for name, parameter in named_parameters(optimizer):
        if is_replicated(parameter) and (values := plain_values(parameter)) is not None:
            mesh, dimensions = parameter.device_mesh, models.replicated_dimensions(parameter.placements)
            if (key := (hash(mesh), *dimensions)) not in found:
                groups = [mesh.get_group(each) for each in dimensions]
                found[key] = Copies("DTensor", models.along(mesh, dimensions), groups, [])
            found[key].weights.append(Weight(name, values))
    yield from found.values()
