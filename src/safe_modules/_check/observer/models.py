"""Which part of which parameter this rank holds, under DDP, FSDP1, FSDP2, tensor parallelism and ZeRO."""

from __future__ import annotations

import collections
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

from safe_modules._check.records import Box, Layout, Span
from safe_modules._check.tensors import local
from safe_modules._probes import models as probes
from safe_modules._probes.models import DDP, ENGINE, FSDP1, FSDP2, alone, is_a, is_dtensor, ranks_of, unwrapped

Slot = tuple[int, str]
"""A module's id, and an attribute of it."""


@dataclass(eq=False)
class Parameter:
    layout: Layout
    weights: Tensor
    """This rank's shard."""

    holder: Tensor
    """What gets the gradient, and what an optimizer is given."""

    window: slice | None = None
    """Its place in FSDP1's flat parameter, if that is the holder."""

    name: str = ""
    wrapper: Any = None
    """The DDP or the DeepSpeed engine around it."""

    compute_dtype: torch.dtype | None = None
    stand_in: Tensor | None = None
    """What FSDP puts in the graph in its place."""

    is_gathered: bool = False


class Models:
    """All modules that have been called for training, or wrapped. It keeps none alive."""

    def __init__(self) -> None:
        self._prefixes, self._parallel = WeakIdKeyDictionary(), WeakIdKeyDictionary()
        self._taken: set[str] = set()
        self._class_counts: collections.Counter[tuple[str, bool]] = collections.Counter()
        self.left_to_the_script = WeakIdKeyDictionary()

    def knows(self, module: nn.Module) -> bool:
        return module in self._prefixes

    def add(self, root: nn.Module) -> None:
        """Parallel models are named apart from the rest, which one rank may call alone, so that the ranks agree."""
        modules = list(probes.prefixed_modules(root))
        is_parallel = any(_is_parallel(module) for _, module in modules)
        known = self._parallel if is_parallel else self._prefixes
        if not (new := [(prefix, module) for prefix, module in modules if module not in known]):
            return
        names = {prefix + name for prefix, module in new for name, _ in module._parameters.items()}
        kind, own = type(unwrapped(root)).__name__, ""
        if not is_parallel:
            self._class_counts[kind, is_parallel] += 1
            own = f"{kind}({number})." if (number := self._class_counts[kind, is_parallel]) > 1 else f"{kind}."
        else:
            if names & self._taken or (self._taken and not names and any(is_a(module, FSDP1) for _, module in new)):
                self._class_counts[kind, is_parallel] += 1
                own = f"{kind}#{self._class_counts[kind, is_parallel] + 1}."
            self._taken |= {own + name for name in names or {""}}
        for prefix, module in new:
            self._prefixes[module] = known.setdefault(module, own + prefix)

    def survey(self) -> dict[Slot, Parameter]:
        """Tied parameters are one object, under the first of their names."""
        modules = list(self._prefixes.keys())
        found = {slot: parameter for module in modules for slot, parameter in _sharded_by_fsdp(module)}
        by_tensor: dict[int, Parameter] = {}
        for module in modules:
            for name, tensor in module._parameters.items():
                if tensor is not None and (id(module), name) not in found and not hasattr(tensor, "_fqns"):
                    found[id(module), name] = by_tensor[id(tensor)] = by_tensor.get(id(tensor)) or _parameter(tensor)
        prefixes = {id(module): self._prefixes[module] for module in modules}
        order = {key: position for position, key in enumerate(prefixes)}
        known = (each for each in found.items() if each[0][0] in order)
        found = dict(sorted(known, key=lambda each: order[each[0][0]]))
        for (module_id, name), parameter in found.items():
            parameter.name = parameter.name or prefixes[module_id] + name
        for module in modules:
            if is_a(module, DDP) or is_a(module, ENGINE):
                _declare_replicas(module, found)
        return found

    def within(self, root: nn.Module, found: dict[Slot, Parameter]) -> dict[Slot, Parameter]:
        ids = set(map(id, root.modules()))
        return {slot: parameter for slot, parameter in found.items() if slot[0] in ids}

    def ignored_by_fsdp(self, root: nn.Module) -> set[int]:
        by_fsdp1 = (module._ignored_params for module in root.modules() if is_a(module, FSDP1))
        return set(map(id, itertools.chain(self.left_to_the_script.keys(), *by_fsdp1)))  # type: ignore[arg-type]


def distinct(found: dict[Slot, Parameter]) -> list[Parameter]:
    return list(dict.fromkeys(found.values()))


def _is_parallel(module: nn.Module) -> bool:
    is_wrapper = any(is_a(module, path) for path in (DDP, ENGINE, FSDP1, FSDP2))
    return is_wrapper or any(map(is_dtensor, module.parameters(recurse=False)))


def _parameter(tensor: Any) -> Parameter:
    if is_dtensor(tensor):
        return Parameter(dtensor_layout(tensor), local(tensor), tensor)
    if getattr(tensor, "ds_tensor", None) is None:
        return Parameter(Layout(tuple(tensor.shape), Span(0, tensor.numel()), alone()), tensor.detach(), tensor)
    team, span = ranks_of(tensor.ds_process_group), Span(*probes.zero3_share(tensor))
    layout = Layout(tuple(tensor.ds_shape), span, team, "ZeRO-3", peers=team)
    shard = tensor.ds_tensor.detach()[: span.stop - span.start]
    return Parameter(layout, shard, tensor, is_gathered=bool(tensor.numel()))


def dtensor_layout(tensor: Any, data_parallel_dimensions: int = 0) -> Layout:
    return _dtensor_layout(tuple(tensor.shape), tensor.placements, tensor.device_mesh, data_parallel_dimensions)


@functools.lru_cache(maxsize=4096)
def _dtensor_layout(shape: tuple[int, ...], placements: Any, mesh: Any, data_parallel_dimensions: int) -> Layout:
    """FSDP2 puts its own dimensions of the mesh first."""
    place = mesh.get_coordinate()
    held = [torch.arange(size, device="cpu") for size in shape]
    for position, placement in enumerate(placements):
        if hasattr(placement, "_split_tensor"):
            line = held[placement.dim].view(*[1] * placement.dim, -1)
            parts, _ = placement._split_tensor(line, mesh.size(position), with_padding=False)
            held[placement.dim] = parts[place[position]].flatten()

    along = functools.partial(probes.along, mesh)
    everything, copies = list(range(mesh.ndim)), probes.replicated_dimensions(placements)
    return Layout(
        shape,
        Box(tuple(_runs(each.tolist()) for each in held)),
        team=along([position for position in everything if position not in copies]),
        library="FSDP2" if data_parallel_dimensions else "tensor parallelism",
        replicas=along(copies),
        peers=along(everything),
        same_batch=along(everything[data_parallel_dimensions:]),
    )


def _runs(held: list[int]) -> tuple[Span, ...]:
    groups = (list(run) for _, run in itertools.groupby(enumerate(held), lambda at: at[1] - at[0]))
    return tuple(Span(run[0][1], run[-1][1] + 1) for run in groups)


def _sharded_by_fsdp(module: Any) -> Iterator[tuple[Slot, Parameter]]:
    """Read from FSDP's own state, since the module shows the gathered parameters for part of each step."""
    if is_a(module, FSDP1) and module._handle is not None:
        yield from _sharded_by_fsdp1(module)
    elif is_a(module, FSDP2):
        state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or filter(None, [state._fsdp_param_group])
        for each in (each for group in groups for each in group.fsdp_params):
            layout = dtensor_layout(tensor := each.sharded_param, each.mesh_info.mesh.ndim)
            parameter = Parameter(layout, local(tensor), tensor, compute_dtype=each.mp_policy.param_dtype)
            parameter.stand_in = getattr(each, "_unsharded_param", None)
            parameter.is_gathered = each.sharded_state.name != "SHARDED"
            yield from (((id(owner), name), parameter) for owner, name in probes.fsdp2_places(each))


def _sharded_by_fsdp1(unit: Any) -> Iterator[tuple[Slot, Parameter]]:
    flat, group = unit._handle.flat_param, ranks_of(unit.process_group)
    if any(extension is not None for extension in flat._param_extensions):
        raise NotImplementedError("FSDP1 over tensor parallelism cannot be followed")
    copies = probes.replica_group(unit)
    team = group if unit._handle.uses_sharded_strategy else alone()
    replicas = alone() if copies is None else ranks_of(copies)
    peers = group if copies is None or copies is unit.process_group else ranks_of(None)
    is_gathered = hasattr(flat, "_full_param_padded") and not unit._handle.needs_unshard()  # Not before its first use.
    shard, members = probes.fsdp1_shard(flat), {}
    for position, (share, shape) in enumerate(zip(probes.fsdp1_shares(flat), flat._shapes, strict=True)):
        layout = Layout(tuple(shape), Span(share.elements.start, share.elements.stop), team, "FSDP1", replicas, peers)
        holder, place = (flat, share.window) if flat._params is None else (flat._params[position], None)
        dtype = unit.mixed_precision.param_dtype
        parameter = Parameter(layout, shard[share.window], holder, place, compute_dtype=dtype, stand_in=flat)
        members[id(share.module), share.name], parameter.is_gathered = parameter, is_gathered
    for tied in flat._shared_param_infos:
        members[id(tied.module), tied.param_name] = members[id(tied.prim_module), tied.prim_param_name]
    yield from members.items()


def _declare_replicas(wrapper: Any, found: dict[Slot, Parameter]) -> None:
    group, library = ranks_of(probes.replica_group(wrapper)), "DDP" if is_a(wrapper, DDP) else "DeepSpeed"
    for module, name in probes.averaged_by(wrapper):
        if (parameter := found.get((id(module), name))) is not None:
            parameter.wrapper, layout = wrapper, parameter.layout
            if layout.library != "ZeRO-3":
                peers = group if len(layout.peers) < 2 else ranks_of(None)
                parameter.layout = layout._replace(library=library, replicas=group, peers=peers)


def gradient_of(parameter: Parameter) -> tuple[Tensor, Layout] | None:
    """This rank's part, and where it lies. A DTensor's gradient need not be placed as its parameter is."""
    if (gradient := parameter.holder.grad) is None:
        return None
    if is_dtensor(gradient):
        return local(gradient), dtensor_layout(gradient)
    values = local(gradient) if parameter.window is None else local(gradient)[parameter.window]
    return (values, parameter.layout) if values.numel() == parameter.weights.numel() else None


def whole_size(parameter: Parameter) -> int:
    return math.prod(parameter.layout.shape)
