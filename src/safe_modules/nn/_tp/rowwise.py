"""Repairs for row-wise linear layers."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from safe_modules.nn._tp.splits import Split

_hidden_biases: dict[int, Any] = {}
"""By the id of their module, for the length of its forward."""


def accept_uneven_input(module: nn.Module, split: Split | None, mesh: DeviceMesh) -> bool:
    """Tell the layer its input's full width, where stock would multiply the local width by the ranks."""
    if split is None or split.side != "input" or split.width % mesh.size() == 0:
        return False
    if any(isinstance(hook, _DeclareWidth) for hook in module._forward_pre_hooks.values()):
        return False
    module.register_forward_pre_hook(_DeclareWidth(split.width, mesh), prepend=True)
    return True


class _DeclareWidth:
    def __init__(self, width: int, mesh: DeviceMesh) -> None:
        self._width = width
        self._mesh = mesh

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> tuple[Any, ...]:
        local, *others = args
        return args if isinstance(local, DTensor) else (from_local_features(local, self._width, self._mesh), *others)


def from_local_features(local: Tensor, width: int, mesh: DeviceMesh) -> DTensor:
    whole = torch.empty(*local.shape[:-1], width, device="meta")
    layout = [Shard(local.dim() - 1)]
    return DTensor.from_local(local.contiguous(), mesh, layout, shape=whole.shape, stride=whole.stride())


def keep_bias(module: nn.Module) -> None:
    """The style adds `_bias` after its sum. If it sees a `bias`, it moves that there for good."""
    module.register_forward_pre_hook(_hide_bias, prepend=True)
    module.register_forward_hook(_restore_bias, always_call=True)


def _hide_bias(module: nn.Module, args: tuple[Any, ...]) -> None:
    bias = _hidden_biases[id(module)] = module._parameters["bias"]
    module._parameters["bias"] = None
    module.__dict__["_bias"] = bias.to_local() if isinstance(bias, DTensor) else bias


def _restore_bias(module: nn.Module, args: tuple[Any, ...], output: Tensor | None) -> None:
    module._parameters["bias"] = _hidden_biases.pop(id(module), None)
    module.__dict__.pop("_bias", None)
