"""What counts as a Llama-style attention: its rotary embedding, its settings, and a check that one is no more."""

from __future__ import annotations

import contextlib
import copy
import inspect
import sys
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from safe_modules.nn._tp.plan import HeadSplitError

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_WITH_MASKS = ("eager", "sdpa", "flex_attention")
_RECORDER = "safe_modules_recorder"


def rotary_angles(positions: Tensor, width: int, theta: float, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    frequencies = theta ** -(torch.arange(0, width, 2, device=positions.device, dtype=torch.float32) / width)
    angles = (positions[..., None] * frequencies).tile(2)
    return angles.cos().to(dtype), angles.sin().to(dtype)


def apply_rotary(queries: Tensor, keys: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Feature `i` turns with feature `i + rotary_dim / 2`. Any features past `rotary_dim` stay as they are."""
    width = cos.shape[-1]

    def rotate(heads: Tensor) -> Tensor:
        low, high = heads[..., :width].chunk(2, dim=-1)
        turned = heads[..., :width] * cos.unsqueeze(-3) + torch.cat([-high, low], dim=-1) * sin.unsqueeze(-3)
        return turned if width == heads.shape[-1] else torch.cat([turned, heads[..., width:]], dim=-1)

    return rotate(queries), rotate(keys)


def read_settings(attention: Any) -> dict[str, Any]:
    """The arguments of a `TensorParallelAttention` of the same shape."""
    kind, config = type(attention).__name__, getattr(attention, "config", None)
    if not hasattr(attention, "head_dim") or any(
        type(getattr(attention, p, None)) is not nn.Linear for p in _PROJECTIONS
    ):
        raise HeadSplitError(f"{kind} needs a head_dim and plain nn.Linear layers named {', '.join(_PROJECTIONS)}")
    extras = [name for name in ("attn_logit_softcapping", "clip_qkv") if getattr(config, name, None)]
    for name, parameter in attention.named_parameters():
        owner = name.partition(".")[0]
        if owner not in _PROJECTIONS and (
            owner not in ("q_norm", "k_norm") or parameter.shape != (attention.head_dim,)
        ):
            extras.append(name)
    if attention.q_proj.out_features != attention.o_proj.in_features:
        extras.append("a query projection wider than its heads")
    if extras:
        raise HeadSplitError(f"{kind} is more than a Llama-style attention: it has {', '.join(extras)}")
    return {
        "hidden_size": attention.q_proj.in_features,
        "num_heads": attention.q_proj.out_features // attention.head_dim,
        "num_kv_heads": attention.k_proj.out_features // attention.head_dim,
        "head_dim": attention.head_dim,
        "bias": attention.q_proj.bias is not None,
        "output_bias": attention.o_proj.bias is not None,
        "dropout": getattr(attention, "attention_dropout", 0.0),
        "scale": getattr(attention, "scaling", None) or getattr(attention, "scale", None),
        "rope_theta": None if "position_embeddings" in _arguments(attention) else _rope_theta(attention),
        "is_causal": getattr(attention, "is_causal", True),
        "sliding_window": _window(attention),
        "layer_idx": getattr(attention, "layer_idx", None),
        "device": attention.q_proj.weight.device,
        "dtype": attention.q_proj.weight.dtype,
    }


def _arguments(attention: nn.Module) -> set[str]:
    return set(inspect.signature(attention.forward).parameters)


def _rope_theta(attention: Any) -> float | None:
    """The base, for a layer that works out its own angles."""
    owners = attention, getattr(attention, "rotary_emb", None), getattr(attention, "config", None)
    values = (getattr(owner, name, None) for owner in owners for name in ("rope_theta", "theta", "base"))
    return next((value for value in values if isinstance(value, (int, float))), None)


def builds_masks(config: Any, tried: str | None) -> bool:
    """Whether a transformers model puts packed documents into its masks. For flash attention it leaves them out."""
    implementation = getattr(config, "_attn_implementation", None)
    is_known = implementation in (None, *_WITH_MASKS) or "flash" in implementation
    if not (is_known or implementation == tried):
        raise HeadSplitError(
            f"the model is now set to the attention {implementation!r}, which TensorParallelAttention would ignore. "
            "Set it before from_attention, which checks what it computes."
        )
    return implementation is not None and "flash" not in implementation


class _Recorded(Exception):
    """Ends a forward at the call of its kernel, and carries that call's options."""


def _record(*args: Any, **options: Any) -> None:
    raise _Recorded(options)


@torch.no_grad()
def _window(attention: Any) -> int | None:
    """The one that it would tell a flash kernel. A config may have a window that this layer, or all, do not use."""
    kernels = getattr(sys.modules[type(attention).__module__], "ALL_ATTENTION_FUNCTIONS", None)
    if kernels is None or not hasattr(getattr(attention, "config", None), "_attn_implementation"):
        window = getattr(attention, "sliding_window", None)
        return window if isinstance(window, int) and window > 0 else None
    kernels[_RECORDER] = _record
    try:
        _try(attention, _RECORDER, attention.q_proj.weight.new_zeros(1, 1, attention.q_proj.in_features))
    except _Recorded as call:
        return call.args[0].get("sliding_window")
    finally:
        del kernels[_RECORDER]
    return None


@torch.no_grad()
def check_same_function(original: Any, sharded: Any) -> None:
    """Try both on a few tokens: layers that look alike differ in their code, some skipping the rotation."""
    weight, device = original.q_proj.weight, sharded.o_proj.weight.device
    if weight.is_meta:
        return
    tokens = 4 if "position_embeddings" in _arguments(original) else 64  # Its own slow angles need room to show.
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, tokens, weight.shape[1], generator=generator, device="cpu").to(weight)
    inputs /= original.q_proj(inputs).std().clamp(min=1e-3)  # Sharp enough attention for a difference to show.
    implementation = getattr(getattr(original, "config", None), "_attn_implementation", None) or ""
    needs_own_masks = "flash" in implementation or implementation == "flex_attention"
    expected = _try(original, "eager" if needs_own_masks else None, inputs)
    inputs = inputs.to(device)
    got = sharded.eval()(inputs, **_call_for(original, inputs))[0].to(expected.device)
    if (got - expected).norm() > max(1e-2, 8 * torch.finfo(weight.dtype).eps) * expected.norm():
        raise HeadSplitError(f"{type(original).__name__} computes something other than Llama-style attention")


def _call_for(attention: Any, inputs: Tensor) -> dict[str, Any]:
    tokens = inputs.shape[1]
    positions = torch.arange(tokens, device=inputs.device)[None]
    offered = {
        "position_embeddings": rotary_angles(positions, attention.head_dim, 2, inputs.dtype),
        "position_ids": positions,
        "attention_mask": inputs.new_full((1, 1, tokens, tokens), torch.finfo(inputs.dtype).min).triu(1),
    }
    return {name: value for name, value in offered.items() if name in _arguments(attention)}


def _try(attention: Any, implementation: str | None, inputs: Tensor) -> Tensor:
    was_training = attention.training
    try:
        with _set_to(attention, implementation) if implementation else contextlib.nullcontext():
            output = attention.eval()(inputs, **_call_for(attention, inputs))
    except (TypeError, RuntimeError, ValueError) as error:
        kind = type(attention).__name__
        raise HeadSplitError(f"{kind} cannot be called as a Llama-style attention is: {error}") from error
    finally:
        attention.train(was_training)
    return output[0] if isinstance(output, tuple) else output


@contextlib.contextmanager
def _set_to(attention: Any, implementation: str) -> Iterator[None]:
    config, attention.config = attention.config, copy.deepcopy(attention.config)
    try:
        attention.config._attn_implementation = implementation
        yield
    finally:
        attention.config = config
