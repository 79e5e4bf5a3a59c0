"""Gradient clipping over plain tensors and DTensors on any meshes."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Shard
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

from safe_modules._runtime.state import Slot
from safe_modules.nn._tp.shared_gradients import before_use


class _PlainShards(NamedTuple):
    mesh: DeviceMesh


Groups = dict[DeviceMesh | _PlainShards | None, list[Tensor]]
_plain_shards: Slot[_PlainShards] = Slot("plain_shards")


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """`torch.nn.utils.clip_grad_norm_` for any mix of plain parameters and DTensors. Call it on every rank.

    Plain gradients count once, as replicas. The norm is returned as a plain tensor.

    Raises:
        RuntimeError: Beside DTensors, there are plain gradients that differ between the ranks.
    """
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    before_use(listed)
    if groups := groups_that_stock_cannot_mix(listed):
        return clip_groups(groups, max_norm, norm_type, error_if_nonfinite, foreach)
    norm = torch.nn.utils.clip_grad_norm_(listed, max_norm, norm_type, error_if_nonfinite, foreach)
    return norm.full_tensor() if isinstance(norm, DTensor) else norm


@torch.compiler.disable
def note_plain_shards(mesh: DeviceMesh, layer: nn.Module, *_: object) -> None:
    """The layer's parameters are plain tensors, and yet each is this rank's shard."""
    for parameter in layer.parameters(recurse=False):
        _plain_shards.set(parameter, _PlainShards(mesh))


def groups_that_stock_cannot_mix(parameters: Sequence[Tensor]) -> Groups | None:
    """The parameters with gradients, by mesh, if torch would refuse to clip them together or get their norm wrong."""
    groups: Groups = {}
    for parameter in parameters:
        if parameter.grad is not None:
            mesh = parameter.grad.device_mesh if isinstance(parameter.grad, DTensor) else _plain_shards.get(parameter)
            groups.setdefault(mesh, []).append(parameter)
    plain_is_allowed = None in groups and DTensor._op_dispatcher._allow_implicit_replication
    has_plain_shards = any(isinstance(mesh, _PlainShards) for mesh in groups)
    return groups if has_plain_shards or len(groups) - plain_is_allowed > 1 else None


@torch.no_grad()
def clip_groups(
    groups: Groups,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    norms: list[Tensor] = []
    for mesh, parameters in groups.items():
        norm = get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type, foreach=foreach)
        if isinstance(norm, DTensor):
            norms.append(norm.full_tensor())
        elif isinstance(mesh, _PlainShards):
            norms += DTensor.from_local(norm[None], mesh.mesh, [Shard(0)]).full_tensor()
        elif mesh is None:
            other = next(other for other in groups if other is not None)
            norms.append(_same_on_every_rank(norm, other.mesh if isinstance(other, _PlainShards) else other))
    total = get_total_norm(norms, norm_type, error_if_nonfinite)
    for parameters in groups.values():
        clip_grads_with_norm_(parameters, max_norm, total, foreach)
    return total


def _same_on_every_rank(norm: Tensor, mesh: DeviceMesh) -> Tensor:
    """Plain gradients count once, as replicas. If they are really shards, no rank knows the true norm."""
    bounds = torch.stack([norm, -norm]).float()
    largest, negated_smallest = DTensor.from_local(bounds, mesh, [Partial("max")] * mesh.ndim).full_tensor()
    if largest + negated_smallest > 0.02 * largest:  # Wide enough for bfloat16 and kernels that are not deterministic.
        raise RuntimeError(
            "cannot clip DTensor gradients together with plain ones that differ between ranks "
            f"(norms from {-negated_smallest:.4g} to {largest:.4g}): make each a DTensor, or reduce it first"
        )
    return largest.to(norm.dtype)
