"""Gradient clipping over plain tensors and DTensors on any meshes."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial
from torch.nn.utils import clip_grads_with_norm_, get_total_norm

Groups = dict[DeviceMesh | None, list[Tensor]]


def groups_that_stock_cannot_mix(parameters: Sequence[Tensor]) -> Groups | None:
    """The parameters with gradients, by mesh, if torch would refuse to clip them together."""
    groups: Groups = {}
    for parameter in parameters:
        if parameter.grad is not None:
            mesh = parameter.grad.device_mesh if isinstance(parameter.grad, DTensor) else None
            groups.setdefault(mesh, []).append(parameter)
    plain_is_allowed = None in groups and DTensor._op_dispatcher._allow_implicit_replication
    return groups if len(groups) - plain_is_allowed > 1 else None


@torch.no_grad()
def clip_groups(
    groups: Groups,
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    norms = []
    for mesh, parameters in groups.items():
        norm = get_total_norm([p.grad for p in parameters if p.grad is not None], norm_type, foreach=foreach)
        if isinstance(norm, DTensor):
            norms.append(norm.full_tensor())
        elif mesh is None:
            norms.append(_same_on_every_rank(norm, next(other for other in groups if other is not None)))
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
