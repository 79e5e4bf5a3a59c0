"""Finds the attention layers of a sharded model, and what stands in the way of aligning each."""

from __future__ import annotations

import gc
import re
import weakref
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from torch import nn
from torch.distributed.tensor import DTensor, Shard

from safe_modules.nn._tp.splits import Split

KEYS = ("k_proj", "wk", "key")
VALUES = ("v_proj", "wv", "value")
OUTPUTS = ("o_proj", "out_proj", "dense", "wo", "output_proj")
QUERIES = ("q_proj", "wq", "query", "q_b_proj", "q_gate_proj", "query_key_value")
# Their outputs, like a query's, are laid out head by head, one block for each query head.
BESIDE_QUERIES = ("kv_b_proj", "gate_proj", "g_proj")

_PER_HEAD_NORM = re.compile(r"(q|k|v|query|key|value)_?(layer_?)?norm")
_FUSED = re.compile(r"qkv|^c_attn|w_pack|kv_proj|to_kv|gate_up|w13", re.IGNORECASE)
_parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


class Attention(NamedTuple):
    name: str
    module: nn.Module
    splits: dict[str, Split]
    num_heads: int
    num_kv_heads: int
    head_dim: int | None

    def named(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in self.splits if name in names]

    def lacks_keys_or_values(self) -> bool:
        return any(name in KEYS + VALUES and name not in self.splits for name in self.module._modules)

    def per_head_norms(self) -> Iterator[nn.Module]:
        """Norms that all heads share, so that a rank sees only its own heads' part of their gradient."""
        for name, child in self.module.named_children():
            shapes = {tuple(parameter.shape) for parameter in child.parameters()}
            if _PER_HEAD_NORM.fullmatch(name) and shapes == {(self.head_dim,)}:
                yield child

    def obstacle(self) -> str | None:
        """Why moving whole heads between ranks would not make this layer exact, if there is a reason."""
        for name, split in self.splits.items():
            known = OUTPUTS if split.side == "input" else QUERIES + KEYS + VALUES + BESIDE_QUERIES
            heads = self.num_kv_heads if name in KEYS + VALUES else self.num_heads
            if split.side == "unknown" or name not in known or split.width % heads:
                return f"{name} is sharded, and not known to be laid out head by head"
        for name, _ in self.module.named_children():
            if name in KEYS + VALUES + OUTPUTS and name not in self.splits:
                return f"the queries are sharded but {name} is not"
        if not self.named(OUTPUTS):
            return "its output projection is not a row-wise layer of the same module"
        if len({split.by_unit for name, split in self.splits.items() if name not in KEYS + VALUES}) > 1:
            return "only some of its query and output projections are split by unit"
        return self._parameter_obstacle()

    def _parameter_obstacle(self) -> str | None:
        for name, parameter in self.module.named_parameters():
            owner = name.partition(".")[0]
            if owner in self.splits:
                continue
            if isinstance(parameter, DTensor) and any(not place.is_replicate() for place in parameter.placements):
                return f"{name} is sharded apart from the projections"
            if _PER_HEAD_NORM.fullmatch(owner) and tuple(parameter.shape) != (self.head_dim,):
                return f"{name} is not shared by all heads"
            if owner == name and parameter.numel() > 1:
                return f"{name} is a parameter of the attention itself, which may differ by head"
        return None


def shared_modules(model: nn.Module, splits: Mapping[nn.Module, Split]) -> Iterator[nn.Module]:
    """Modules that every rank holds whole but applies to its own slice: per-head norms, and learned activations."""
    for attention in find_attentions(model, splits):
        yield from attention.per_head_norms()
    for module in model.modules():
        if {"output", "input"} <= {splits[child].side for child in module.children() if child in splits}:
            for name, child in module.named_children():
                if name in ("act", "act_fn", "activation") and {p.numel() for p in child.parameters()} == {1}:
                    yield child


def fused_layers(model: nn.Module, splits: Mapping[nn.Module, Split]) -> Iterator[str]:
    """Column-wise layers in plain chunks whose outputs the model probably cuts into parts, by name or by width."""
    for prefix, module in model.named_modules():
        layers = {name: child._modules.get("base_layer") or child for name, child in module.named_children()}
        linear = [splits.get(layer) for layer in layers.values() if hasattr(layer, "out_features")]
        is_pair = [split and split.side for split in linear] == ["output", "input"]
        consumed = [split.width for split in linear if split and split.side == "input"]
        for name, layer in layers.items():
            if layer not in splits or splits[layer].side != "output":
                continue
            parts = splits[layer].width / consumed[0] if is_pair else 1
            is_by_head = name == "query_key_value" and parts == 3  # As in GPT-NeoX and BLOOM.
            is_chunked = type(layer.weight.placements[-1]) is Shard
            if (_FUSED.search(name) or 1 < parts <= 3) and is_chunked and not is_by_head:
                yield f"{prefix}.{name}".lstrip(".")


def find_attentions(model: nn.Module, splits: Mapping[nn.Module, Split]) -> Iterator[Attention]:
    """Layers whose queries are local slices. One that gathers them is right already, whatever its names."""
    for name, module in model.named_modules():
        # An adapter that came before the sharding holds the projection as its `base_layer`.
        layers = {
            child_name: child._modules.get("base_layer") or child for child_name, child in module.named_children()
        }
        own = {child_name: splits[layer] for child_name, layer in layers.items() if layer in splits}
        sliced = [child_name for child_name, split in own.items() if split.side != "input"]
        if not any(child_name in QUERIES or "qkv" in child_name for child_name in sliced):
            continue
        config = getattr(module, "config", None)
        head_dim = _first(module, "head_dim", "head_size", "attention_head_size") or _first(config, "head_dim")
        counts = _counts_by_width(own, head_dim)
        if counts is None:
            heads = _first(config, "num_attention_heads") or _first(module, "num_attention_heads")
            counts = None if heads is None else (heads, heads)
        if counts is not None:
            yield Attention(name or type(module).__name__, module, own, *counts, head_dim)


def _counts_by_width(splits: dict[str, Split], head_dim: int | None) -> tuple[int, int] | None:
    """Widths are the surest source: a script may have divided the module's own counts by the number of ranks."""
    widths = {name: split.width for name, split in splits.items() if split.held}
    query, key, value, output = (
        next((widths[name] for name in names if name in widths), 0) for names in (QUERIES, KEYS, VALUES, OUTPUTS)
    )
    if not (head_dim and query and key) or key % head_dim:
        return None
    kv_heads = key // head_dim
    # A query projection may hold a gate as well, and values may be narrower than keys.
    return (output * kv_heads // value if output and value else query // head_dim), kv_heads


def _first(owner: object, *names: str) -> int | None:
    values = (getattr(owner, name, None) for name in names)
    return next((value for value in values if isinstance(value, int)), None)


def parent_of(layer: nn.Module) -> nn.Module | None:
    """The module that holds a layer. torch keeps no link to it, and the model may be older than `patch_all()`.

    So this walks the heap. One walk serves every layer that exists by then.
    """
    if not _is_known(layer):
        for candidate in gc.get_objects():
            if issubclass(type(candidate), nn.Module) and isinstance(children := vars(candidate).get("_modules"), dict):
                _parents.update(dict.fromkeys(map(id, children.values()), candidate))
    return _parents[id(layer)] if _is_known(layer) else None


def _is_known(layer: nn.Module) -> bool:
    parent = _parents.get(id(layer))
    return parent is not None and any(child is layer for child in parent.children())
