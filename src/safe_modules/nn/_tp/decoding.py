"""Spares token-by-token decoding the exchange of keys and values, by exchanging their weights once."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

_STYLE_MODULES = ("torch.distributed.tensor.", "transformers.distributed.", "transformers.integrations.tensor_parallel")


class ReplicatedWeights:
    """The key and value weights of this rank's whole heads, kept for one generation.

    A fused optimizer or a write to `.data` changes a weight without a trace, so no copy is trusted for longer:
    it is dropped by any call that is not a decoding step on the same cache, and when that cache is freed.
    """

    def __init__(self) -> None:
        self._input_is_whole = False
        self._owner: weakref.ref[Any] | None = None
        self._versions: list[int] = []
        self._weights: Sequence[Tensor] = ()

    def observe(self, input: Tensor, output: Tensor) -> None:
        """Note a call that went through the projections."""
        self._input_is_whole = not isinstance(input, DTensor) and input.shape[:-1] == output.shape[:-1]
        self._forget()

    def decode(
        self, projections: Sequence[Any], input: Tensor, cache: Any, send: Callable[[list[Tensor]], Sequence[Tensor]]
    ) -> tuple[Tensor, ...] | None:
        """Keys and values for one new token, or `None` if this call must go through the projections."""
        if torch.is_grad_enabled() or not self._input_is_whole or input.shape[1:-1] != (1,):
            return None
        # An adapter, a quantised layer or somebody's hook would be bypassed.
        if any(type(p) is not nn.Linear or p.in_features != input.shape[-1] for p in projections):
            return None
        if not all(map(_has_plain_weights, projections)) or not all(map(_has_only_its_styles_hooks, projections)):
            return None
        versions = [0 if p.weight.is_inference() else p.weight._version for p in projections]
        if self._owner is None or self._owner() is not cache or versions != self._versions:
            # With the bias as one more row, each is an activation of `in_features + 1` tokens.
            self._weights = send([torch.cat(list(map(_as_rows, p.parameters()))) for p in projections])
            self._owner, self._versions = weakref.ref(cache, self._forget), versions
        width = input.shape[-1]
        return tuple(F.linear(input, w[:width].t(), w[width] if len(w) > width else None) for w in self._weights)

    def _forget(self, _: object = None) -> None:
        self._owner, self._weights = None, ()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_owner": None, "_weights": ()}


def _has_only_its_styles_hooks(projection: nn.Module) -> bool:
    hooks = [*projection._forward_pre_hooks.values(), *projection._forward_hooks.values()]
    hooks += [vars(projection)["forward"]] if "forward" in vars(projection) else []
    return all(getattr(hook, "__globals__", {}).get("__name__", "").startswith(_STYLE_MODULES) for hook in hooks)


def _has_plain_weights(projection: nn.Module) -> bool:
    """torchao keeps the class `nn.Linear`, and quantizes inside a tensor subclass."""
    return all(type(_local(parameter)) in (Tensor, nn.Parameter) for parameter in projection.parameters())


def _local(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


def _as_rows(parameter: Tensor) -> Tensor:
    local = _local(parameter)
    return local.t() if local.dim() == 2 else local.unsqueeze(0)
