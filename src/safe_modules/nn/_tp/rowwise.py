"""Repairs for row-wise linear layers."""

from __future__ import annotations

from collections.abc import Callable
from types import MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard

from safe_modules._runtime.state import shadowed
from safe_modules.nn._tp.splits import Split

_LINEAR_FORWARD = nn.Linear.forward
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


def keep_bias(module: nn.Module, may_widen: bool) -> None:
    """Add the bias after the sum ourselves. If transformers' style sees it, it takes it off the module for good.

    `may_widen`: the style's own addition is not in place, so under autocast its result has the bias's dtype.
    """
    if type(module).forward is not _LINEAR_FORWARD or "forward" in vars(module):
        module.register_forward_pre_hook(_hide_bias, prepend=True)
        module.register_forward_hook(_restore_and_add if may_widen else _restore_and_add_bias, always_call=True)
        return
    # Here a forward need change nothing on the module, which dynamo cannot trace before torch 2.13.
    for hooks in (module._forward_pre_hooks, module._forward_hooks):
        styles = {
            key: hook for key, hook in hooks.items() if getattr(hook, "__module__", "").startswith("transformers.")
        }
        hooks.update({key: _shown_no_bias(hook) for key, hook in styles.items()})
    module.forward = MethodType(_without_bias, module)
    module.register_forward_hook(_add_bias if may_widen else _add_bias_narrowly)


class _NoBias:
    """Stands in for the layer in its style's hooks, which read nothing else of it."""


def _shown_no_bias(hook: Callable[..., Any]) -> Callable[..., Any]:
    stand_in = _NoBias()
    return lambda module, *args: hook(stand_in, *args)


def _without_bias(module: Any, input: Tensor) -> Tensor:
    if type(module).forward is _LINEAR_FORWARD:
        return F.linear(input, module.weight)
    with shadowed(module, "bias", None):  # The script has since given the layer another class, or the class a forward.
        return type(module).forward(module, input)


def _add_bias(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    bias = module.bias
    return output if bias is None else output + (bias.to_local() if isinstance(bias, DTensor) else bias)


def _add_bias_narrowly(module: Any, args: tuple[Any, ...], output: Tensor) -> Tensor:
    return _add_bias(module, args, output).to(output.dtype)


def _hide_bias(module: nn.Module, args: tuple[Any, ...]) -> None:
    _hidden_biases[id(module)] = module._parameters["bias"]
    module._parameters["bias"] = None


def _restore_and_add(module: nn.Module, args: tuple[Any, ...], output: Tensor | None) -> Any:
    module._parameters["bias"] = _hidden_biases.pop(id(module), None)
    return None if output is None else _add_bias(module, args, output)


def _restore_and_add_bias(module: nn.Module, args: tuple[Any, ...], output: Tensor | None) -> Tensor | None:
    total = _restore_and_add(module, args, output)
    return None if output is None else total.to(output.dtype)
