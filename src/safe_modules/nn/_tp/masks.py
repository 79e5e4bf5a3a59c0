"""Which keys each query sees, and a call of SDPA that keeps CUDA off its quadratic math kernel.

A rule, such as a window or packed documents, is turned into a mask for one block of queries at a time. Each block is
recomputed in backward, since keeping their masks would take as much memory as one for all the tokens.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

QUERIES_PER_BLOCK = 1024

Kernel = Callable[..., Tensor]


def fused_attention(
    queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None = None, **options: Any
) -> Tensor:
    """On CUDA only the flash kernel takes shared key heads, and it takes neither a mask nor float32."""
    repeats = queries.shape[1] // keys.shape[1]
    if repeats > 1 and (mask is not None or (not values.is_cpu and values.element_size() > 2)):
        keys, values, repeats = keys.repeat_interleave(repeats, 1), values.repeat_interleave(repeats, 1), 1
    return F.scaled_dot_product_attention(queries, keys, values, attn_mask=mask, enable_gqa=repeats > 1, **options)


class Rule(NamedTuple):
    """What a flash kernel is told in place of a mask."""

    positions: Tensor
    """Each query's place in the whole sequence."""

    is_causal: bool
    window: int | None

    padding: Tensor | None
    """`(batch, keys)`, with 0 for padding."""

    documents: Tensor | None
    """`(batch or 1, tokens)`: the number of each token's document."""

    def attend(self, kernel: Kernel, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        tokens, count = queries.shape[2], keys.shape[2]
        is_unbounded = self.padding is None and self.documents is None and count <= (self.window or count)
        if is_unbounded and (count == tokens or not self.is_causal):
            return kernel(queries, keys, values, is_causal=self.is_causal)
        # A sliding cache has dropped its oldest keys, and a static one ends in empty slots.
        key_positions = torch.arange(count, device=keys.device) + (self.positions[-1] + 1 - count).clamp(min=0)
        padding = None if self.padding is None else self._padding_of_keys(self.padding, count)

        def attend_block(rows: slice, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
            columns = self._keys_in_reach(rows) if count == tokens else slice(None)
            distance = self.positions[rows, None] - key_positions[columns]
            allowed = distance >= 0 if self.is_causal else torch.ones_like(distance, dtype=torch.bool)
            if self.window is not None:
                allowed &= distance.abs() < self.window
            if padding is not None:
                allowed = allowed & padding[:, None, None, columns]
            if self.documents is not None:
                allowed = allowed & (self.documents[:, None, rows, None] == self.documents[:, None, None, columns])
            return kernel(queries, keys[:, :, columns], values[:, :, columns], allowed)

        return _by_blocks(attend_block, queries, keys, values)

    def _padding_of_keys(self, padding: Tensor, count: int) -> Tensor:
        width = padding.shape[1]
        if width == 1 or width >= count:
            return padding[:, -count:].bool().expand(-1, count)
        if not torch.compiler.is_compiling() and self.positions[-1] >= width:
            raise ValueError(f"attention_mask covers {width} tokens, and must also cover those in the cache")
        return F.pad(padding.bool(), (0, count - width))

    def _keys_in_reach(self, rows: slice) -> slice:
        start = 0 if self.window is None else max(0, rows.start - self.window + 1)
        return slice(start, rows.stop if self.is_causal else None)


def attend_under_block_mask(
    kernel: Kernel, mask: Any, heads: range, queries: Tensor, keys: Tensor, values: Tensor
) -> Tensor:
    """For flex attention's `BlockMask`. Its own kernel would need compiling, and has no backward on the CPU."""
    from torch.nn.attention.flex_attention import create_mask

    heads = heads if mask.shape[1] > 1 else range(1)
    tiles, (height, width) = mask.to_dense()[:, heads.start : heads.stop].bool(), mask.BLOCK_SIZE
    tile_of_key = torch.arange(keys.shape[2], device=keys.device) // width

    def attend_block(rows: slice, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
        def shifted(batch: Tensor, head: Tensor, query: Tensor, key: Tensor) -> Tensor:
            return mask.mask_mod(batch, head + heads.start, query + rows.start, key)

        allowed = create_mask(shifted, mask.shape[0], len(heads), queries.shape[2], keys.shape[2], keys.device)
        tile_of_query = torch.arange(rows.start, rows.stop, device=keys.device) // height
        return kernel(queries, keys, values, allowed & tiles[:, :, tile_of_query][..., tile_of_key])

    return _by_blocks(attend_block, queries, keys, values)


def _by_blocks(attend_block: Kernel, queries: Tensor, keys: Tensor, values: Tensor) -> Tensor:
    if queries.shape[2] <= QUERIES_PER_BLOCK:
        return attend_block(slice(0, queries.shape[2]), queries, keys, values)
    if torch.is_grad_enabled():
        attend_block = functools.partial(checkpoint, attend_block, use_reentrant=False)
    attended = []
    for number, block in enumerate(queries.split(QUERIES_PER_BLOCK, dim=2)):
        start = number * QUERIES_PER_BLOCK
        attended.append(attend_block(slice(start, start + block.shape[2]), block, keys, values))
    return torch.cat(attended, dim=2)


def documents_from_ends(ends: Tensor, batch: int, tokens: int) -> Tensor:
    """`ends` is flash attention's `cu_seq_lens`, which counts through the flattened batch."""
    places = torch.arange(batch * tokens, device=ends.device, dtype=ends.dtype)
    return torch.bucketize(places, ends, right=True).view(batch, tokens)


def documents_from_positions(position_ids: Tensor) -> Tensor | None:
    """As for transformers' flash attention, a document begins where the positions start over, not where they jump."""
    starts = position_ids[..., 1:] == position_ids.amin(-1, keepdim=True)
    if not torch.compiler.is_compiling() and not starts.any():
        return None
    return F.pad(starts.cumsum(-1), (1, 0))
