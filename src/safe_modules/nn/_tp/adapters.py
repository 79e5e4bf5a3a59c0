"""Fits an unsharded low-rank adapter to a sharded layer. It stays whole, so it saves and loads as usual."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard

from safe_modules.nn._tp.rowwise import from_local_features


def fit_adapter(
    down: nn.Linear, up: nn.Linear, mesh: DeviceMesh, is_rowwise: bool, before_first_use: Callable[[], object]
) -> None:
    """Every rank computes the whole adapter, so each gets its whole gradient."""
    adapter = _Adapter([down, up], mesh, before_first_use)
    down.register_forward_pre_hook(adapter.start_alike)
    if is_rowwise:
        down.register_forward_pre_hook(adapter.gather_input)
    else:
        down.register_forward_pre_hook(adapter.unwrap_input)
        up.register_forward_hook(adapter.slice_output)


class _Adapter:
    def __init__(self, layers: list[nn.Linear], mesh: DeviceMesh, before_first_use: Callable[[], object]) -> None:
        self._unsynchronised = layers
        self._mesh = mesh
        self._before_first_use = before_first_use

    def start_alike(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        """Each rank drew its own initial weights. Not done when the adapter is added, which is no collective."""
        while self._unsynchronised:
            self._before_first_use()
            for parameter in self._unsynchronised.pop().parameters():
                dist.broadcast(parameter.data, group=self._mesh.get_group(), group_src=0)

    def unwrap_input(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Tensor]:
        return (args[0].full_tensor() if isinstance(args[0], DTensor) else args[0],)

    def gather_input(self, module: nn.Linear, args: tuple[Any, ...]) -> tuple[Tensor]:
        return (from_local_features(args[0], module.in_features, self._mesh).full_tensor(),)

    def slice_output(self, module: nn.Module, args: tuple[Any, ...], output: Tensor) -> Tensor:
        whole = DTensor.from_local(output, self._mesh, [Replicate()])
        return whole.redistribute(placements=[Shard(output.dim() - 1)]).to_local()
