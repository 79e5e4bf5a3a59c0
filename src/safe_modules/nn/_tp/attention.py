"""Grouped-query attention over any number of ranks."""

from __future__ import annotations

import copy
import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

from safe_modules._runtime.ranks import uses_nccl
from safe_modules.nn._tp.alignment import align
from safe_modules.nn._tp.by_hand import process_group
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.llama_style import (
    apply_rotary,
    builds_masks,
    check_same_function,
    read_settings,
    rotary_angles,
)
from safe_modules.nn._tp.masks import (
    Rule,
    attend_under_block_mask,
    documents_from_ends,
    documents_from_positions,
    fused_attention,
)
from safe_modules.nn._tp.optimizers import allow_mixed_parameters
from safe_modules.nn._tp.plan import Uneven, plan_heads
from safe_modules.nn._tp.rowwise import accept_uneven_input
from safe_modules.nn._tp.shared_gradients import sum_gradients
from safe_modules.nn._tp.splits import note_style, split_by_style
from safe_modules.nn._tp.survey import Attention

_MISNAMED = ("mask", "attn_mask", "key_padding_mask", "kv_cache", "freqs_cis", "rope", "cos", "sin", "head_mask")


class KVCache:
    """This rank's keys and values for one generation, by layer. A transformers `Cache` serves as well."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[Tensor, Tensor]] = {}
        self._unnumbered: dict[nn.Module, int] = {}

    def _place_of(self, layer: nn.Module) -> int:
        return self._unnumbered.setdefault(layer, len(self._unnumbered))

    def get_seq_length(self, layer_idx: int = 0) -> int:
        return self._layers[layer_idx][0].shape[2] if layer_idx in self._layers else 0

    def update(self, keys: Tensor, values: Tensor, layer_idx: int, *_: Any) -> tuple[Tensor, Tensor]:
        """Append, and return all the keys and values so far."""
        if layer_idx in self._layers:
            old_keys, old_values = self._layers[layer_idx]
            keys, values = torch.cat([old_keys, keys], dim=2), torch.cat([old_values, values], dim=2)
        self._layers[layer_idx] = keys, values
        return keys, values


class TensorParallelAttention(nn.Module):
    """Llama-style attention whose heads are split over ranks, evenly or not.

    Input and output are the same on every rank. The projections' weights are DTensors of the ordinary, unpadded
    shapes, so `load_state_dict` takes a plain attention's weights, or `full_state_dict()` from any rank count.
    Build it on every rank of `group`; all take the first rank's initial weights. From then on, torch's optimizers in
    this process take DTensors and plain parameters in one group, which their `foreach` and fused kernels refuse.

    Args:
        num_kv_heads: By default `num_heads`.
        head_dim: By default `hidden_size // num_heads`.
        group: A process group or a mesh of one dimension, by default the world.
        uneven: As for :func:`plan_heads`.
        bias: For the query, key and value projections. `output_bias` is for the fourth.
        rope_theta: The base of rotary embeddings, for calls that pass no `position_embeddings`.
        sliding_window: A token sees those that are less than this far from it, itself included.
        layer_idx: This layer's place in a cache. Without it, a :class:`KVCache` numbers layers as they come.

    Attributes:
        heads: This rank's entry of :func:`plan_heads`.
    """

    def __init__(
        self,
        hidden_size: int,
        num_heads: int,
        num_kv_heads: int | None = None,
        head_dim: int | None = None,
        *,
        group: dist.ProcessGroup | DeviceMesh | None = None,
        uneven: Uneven = "pad",
        bias: bool = False,
        output_bias: bool = False,
        dropout: float = 0.0,
        scale: float | None = None,
        is_causal: bool = True,
        rope_theta: float | None = None,
        layer_idx: int | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        sliding_window: int | None = None,
    ) -> None:
        super().__init__()
        self._team = Team(process_group(group))
        kv_heads = num_heads if num_kv_heads is None else num_kv_heads
        self.heads = plan_heads(num_heads, kv_heads, self._team.size, uneven)[self._team.rank]
        if head_dim is None and hidden_size % num_heads:
            raise ValueError(f"hidden_size {hidden_size} is not a multiple of {num_heads} heads: give head_dim")
        if sliding_window is not None and sliding_window < 1:
            raise ValueError(f"sliding_window must be at least 1, or None for no window, not {sliding_window}")
        self.head_dim = head_dim or hidden_size // num_heads
        self.dropout, self.scale, self.is_causal = dropout, scale, is_causal
        self.rope_theta, self.sliding_window, self.layer_idx = rope_theta, sliding_window, layer_idx
        self._config: Any = None
        """That of the transformers model, which may be set to another kind of attention at any time."""
        self._tried_implementation: str | None = None
        self._rotate: Callable[..., tuple[Tensor, Tensor]] = apply_rotary
        self.mesh = group if isinstance(group, DeviceMesh) else _mesh_of(self._team.group, device)

        self.q_proj = nn.Linear(hidden_size, num_heads * self.head_dim, bias, device, dtype)
        self.k_proj = nn.Linear(hidden_size, kv_heads * self.head_dim, bias, device, dtype)
        self.v_proj = nn.Linear(hidden_size, kv_heads * self.head_dim, bias, device, dtype)
        self.o_proj = nn.Linear(num_heads * self.head_dim, hidden_size, output_bias, device, dtype)
        splits: dict[str, Any] = {}
        for name, projection in self.named_children():
            style = RowwiseParallel() if name == "o_proj" else ColwiseParallel()
            inspect.unwrap(parallelize_module)(projection, self.mesh, style)  # Unpatched: we align it ourselves.
            note_style(projection, style)
            splits[name] = split_by_style(style, projection, self._team.size)
        accept_uneven_input(self.o_proj, splits["o_proj"], self.mesh)
        align([Attention("attention", self, splits, num_heads, kv_heads, self.head_dim)], self._team, uneven)
        self.q_norm: nn.Module = nn.Identity()
        self.k_norm: nn.Module = nn.Identity()
        self.register_load_state_dict_pre_hook(_shard_plain_weights)
        allow_mixed_parameters()

    @classmethod
    def from_attention(
        cls, attention: nn.Module, group: dist.ProcessGroup | DeviceMesh | None = None, uneven: Uneven = "pad"
    ) -> TensorParallelAttention:
        """Shard a copy of an unsharded Llama-style attention, which it can replace in a transformers model.

        `attention` may be on the CPU; the copy is on the mesh's device. The model may be set to eager, SDPA, flash or
        flex attention, before or after. The copy computes what that setting means, always with SDPA's kernels.

        Raises:
            HeadSplitError: `attention` computes something else, such as capped logits, or cannot be tried.
        """
        layer = cls(**read_settings(attention), group=group, uneven=uneven)
        layer._rotate = getattr(sys.modules[type(attention).__module__], "apply_rotary_pos_emb", apply_rotary)
        layer._config = getattr(attention, "config", None)
        layer._tried_implementation = getattr(layer._config, "_attn_implementation", None)
        for name in ("q_norm", "k_norm"):
            if isinstance(getattr(attention, name, None), nn.Module):
                setattr(layer, name, copy.deepcopy(getattr(attention, name)).to(layer.o_proj.weight.device))
                sum_gradients(getattr(layer, name), layer._team, surely_partial=True)
        layer.load_state_dict(attention.state_dict())
        for name, parameter in attention.named_parameters():
            layer.get_parameter(name).requires_grad_(parameter.requires_grad)
        check_same_function(attention, layer)
        return layer.train(attention.training)

    def full_state_dict(self) -> dict[str, Tensor]:
        """The weights as plain, whole tensors, on every rank. A collective."""
        return {name: t.full_tensor() if isinstance(t, DTensor) else t for name, t in self.state_dict().items()}

    def forward(
        self,
        hidden_states: Tensor,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        attention_mask: Tensor | None = None,
        cache: Any = None,
        **kwargs: Any,
    ) -> tuple[Tensor, None]:
        """Returns `(output, None)`, as a transformers attention does when it gives no weights.

        Args:
            hidden_states: `(batch, tokens, hidden_size)`.
            position_embeddings: Rotary `(cos, sin)`, each `(batch or 1, tokens, rotary_dim)`.
            attention_mask: `(batch, keys)` with 0 for padding, which is combined with the causal mask; or the whole
                mask, `(batch, 1 or num_heads, tokens, keys)`, additive or `True` where attention is allowed; or flex
                attention's `BlockMask`. A whole mask also stands for the window and the documents.
            cache: A :class:`KVCache` or a transformers cache. `past_key_value(s)` mean the same.
            kwargs: `position_ids` is used with `rope_theta`. `cu_seq_lens_q` gives the ends of packed documents, and
                so does `position_ids` in a model that is set to flash attention. `is_causal` overrides the layer's.
                The rest of what transformers passes is ignored.
        """
        for name in _MISNAMED:
            if kwargs.get(name) is not None:
                raise TypeError(f"{name}= would be ignored: pass attention_mask, cache or position_embeddings")
        if cache is None:
            cache = kwargs.get("past_key_values", kwargs.get("past_key_value"))
        if "Paged" in type(cache).__name__:
            raise TypeError("a paged cache, as continuous batching uses, needs transformers' own attention")
        batch, tokens, _ = hidden_states.shape
        if torch.is_grad_enabled():  # One DTensor for all three, so that backward sums the input's gradient once.
            hidden_states = DTensor.from_local(hidden_states, self.mesh, [Replicate()])
        shape = (batch, tokens, -1, self.head_dim)
        queries = self.q_norm(self.q_proj(hidden_states).view(shape)).transpose(1, 2)
        keys = self.k_norm(self.k_proj(hidden_states).view(shape)).transpose(1, 2)
        values = self.v_proj(hidden_states).view(shape).transpose(1, 2)

        place = self._place_in(cache)
        past = 0 if cache is None else cache.get_seq_length(place)
        # transformers 4 passes them, and its caches of a fixed size cannot tell.
        positions = None if cache is None else kwargs.get("cache_position")
        positions = torch.arange(tokens, device=queries.device) + past if positions is None else positions
        if position_embeddings is None and self.rope_theta is not None:
            position_ids = kwargs.get("position_ids")
            position_ids = positions[None] if position_ids is None else position_ids
            position_embeddings = rotary_angles(position_ids, self.head_dim, self.rope_theta, queries.dtype)
        if position_embeddings is not None:
            queries, keys = self._rotate(queries, keys, *position_embeddings)
        if cache is not None:
            keys, values = cache.update(keys, values, place, {"cache_position": positions})

        attended = self._attend(queries, keys, values, attention_mask, positions, kwargs)
        return self.o_proj(attended.transpose(1, 2).reshape(batch, tokens, -1)), None

    def _place_in(self, cache: Any) -> int | None:
        if cache is None or self.layer_idx is not None:
            return self.layer_idx
        if not isinstance(cache, KVCache):
            raise ValueError(f"a {type(cache).__name__} needs the attention to be built with layer_idx")
        return cache._place_of(self)

    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Any, positions: Tensor, options: dict[str, Any]
    ) -> Tensor:
        kernel = functools.partial(fused_attention, dropout_p=self.dropout if self.training else 0.0, scale=self.scale)
        has_masks_built = builds_masks(self._config, self._tried_implementation)
        heads = self.heads.query_heads or range(1)
        if hasattr(mask, "mask_mod"):
            return attend_under_block_mask(kernel, mask, heads, queries, keys, values)
        if mask is not None and mask.dim() == 4:
            mask = mask if mask.shape[1] == 1 else mask[:, heads.start : heads.stop]
            return kernel(queries, keys, values, mask[..., : keys.shape[2]])
        if mask is not None and mask.dim() != 2:
            raise ValueError(f"attention_mask must have 2 or 4 dimensions, not shape {tuple(mask.shape)}")
        if mask is not None and mask.is_floating_point() and not mask.max() > 0:
            raise ValueError(
                "a mask of 2 dimensions is 1 for tokens and 0 for padding; give an additive one 4 dimensions"
            )
        is_causal = self.is_causal if options.get("is_causal") is None else options["is_causal"]
        documents = None if has_masks_built else self._documents(queries, keys, mask, options)
        return Rule(positions, is_causal, self.sliding_window, mask, documents).attend(kernel, queries, keys, values)

    def _documents(self, queries: Tensor, keys: Tensor, padding: Tensor | None, options: dict[str, Any]) -> Any:
        batch, _, tokens, _ = queries.shape
        if (ends := options.get("cu_seq_lens_q")) is not None and padding is None:
            if keys.shape[2] != tokens:
                raise ValueError("packed documents cannot be continued from a cache: pad them, or pass a whole mask")
            return documents_from_ends(ends, batch, tokens)
        is_flash = "flash" in (getattr(self._config, "_attn_implementation", None) or "")
        if is_flash and padding is None and keys.shape[2] == tokens and options.get("position_ids") is not None:
            return documents_from_positions(options["position_ids"])
        return None


def _mesh_of(group: dist.ProcessGroup, device: torch.device | str | None) -> DeviceMesh:
    """On the device that was asked for, if the group serves it. One such as "cpu:gloo,cuda:nccl" prefers its GPU."""
    asked = torch.empty(0, device=device).device.type.replace("meta", "cpu")
    served = [each.type for each in group._device_types]
    prefers_gpu = device is None and uses_nccl(group)
    is_served = asked in served or not served
    return DeviceMesh.from_group(group, "cuda" if prefers_gpu else asked if is_served else served[0])


def _shard_plain_weights(module: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for name, parameter in module.named_parameters():
        value = state_dict.get(prefix + name)
        if isinstance(parameter, DTensor) and isinstance(value, Tensor) and not isinstance(value, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            state_dict[prefix + name] = distribute_tensor(value.detach(), mesh, placements, src_data_rank=None)
