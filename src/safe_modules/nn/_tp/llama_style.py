"""What counts as a Llama-style attention: its rotary embedding, its settings, and a check that one is no more."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from safe_modules.nn._tp.plan import HeadSplitError

_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")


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


@torch.no_grad()
def check_same_function(original: Any, sharded: nn.Module) -> None:
    """Try both on a few tokens: layers that look alike differ in their code, some skipping the rotation."""
    weight, kind = original.q_proj.weight, type(original).__name__
    if weight.is_meta:
        return
    tokens = 4 if "position_embeddings" in _arguments(original) else 64  # Its own slow angles need room to show.
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(1, tokens, weight.shape[1], generator=generator, device="cpu").to(weight)
    inputs /= original.q_proj(inputs).std().clamp(min=1e-3)  # Sharp enough attention for a difference to show.
    positions = torch.arange(tokens, device=weight.device)[None]
    offered = {
        "position_embeddings": rotary_angles(positions, original.head_dim, 2, weight.dtype),
        "position_ids": positions,
        "attention_mask": weight.new_full((1, 1, tokens, tokens), torch.finfo(weight.dtype).min).triu(1),
    }
    call = {name: value for name, value in offered.items() if name in _arguments(original)}
    was_training = original.training
    try:
        expected = original.eval()(inputs, **call)
    except (TypeError, RuntimeError, ValueError) as error:
        raise HeadSplitError(f"{kind} cannot be called as a Llama-style attention is: {error}") from error
    finally:
        original.train(was_training)
    got = sharded.eval()(inputs, **call)[0]
    expected = expected[0] if isinstance(expected, tuple) else expected
    if (got - expected).norm() > max(1e-2, 8 * torch.finfo(weight.dtype).eps) * expected.norm():
        raise HeadSplitError(f"{kind} computes something other than Llama-style attention")
