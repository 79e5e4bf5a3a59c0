"""Aligns a model that was sharded by hand."""

from __future__ import annotations

from typing import Any, Literal

import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor

from safe_modules.nn._tp.alignment import align
from safe_modules.nn._tp.exchange import Team
from safe_modules.nn._tp.plan import HeadSplitError, Uneven
from safe_modules.nn._tp.shared_gradients import sum_gradients
from safe_modules.nn._tp.splits import Split, consecutive
from safe_modules.nn._tp.survey import find_attentions

_SIDES: dict[str, Literal["output", "input"]] = {
    "q_proj": "output",
    "k_proj": "output",
    "v_proj": "output",
    "o_proj": "input",
}


def align_heads(
    model: nn.Module, group: dist.ProcessGroup | DeviceMesh | None = None, uneven: Uneven = "pad"
) -> nn.Module:
    """Repair, in place, a model whose attention was sharded into chunks that cut through heads. Returns `model`.

    Each attention needs a `head_dim`, and `q_proj`, `k_proj`, `v_proj` and `o_proj` of your own, whose `weight`
    is this rank's consecutive chunk in `nn.Linear`'s layout: of the rows for the first three, and of the columns
    for `o_proj`. Weights are not touched, and an even split gets no exchange. The gradients of per-head
    `q_norm` and `k_norm` are summed over the ranks, unless your code has done so by then.

    Call it on every rank of `group`, which is by default the world.

    Raises:
        HeadSplitError: The layout cannot be made exact, or is uneven and `uneven="error"`.
    """
    team = Team(process_group(group))
    layers = {name: m for name, m in model.named_modules() if all(p in m._modules for p in _SIDES)}
    mine = {
        name: [_local_width(layer._modules[p], side) for p, side in _SIDES.items()] for name, layer in layers.items()
    }
    everyones: list[Any] = [None] * team.size
    dist.all_gather_object(everyones, mine, group=team.group)
    if any(theirs.keys() != mine.keys() for theirs in everyones):
        raise HeadSplitError("the ranks of this group hold different attention layers")
    if not layers:
        raise HeadSplitError(f"{type(model).__name__} has no module with all of {', '.join(_SIDES)}")

    splits: dict[Any, Split] = {}
    for name, layer in layers.items():
        for position, (projection, side) in enumerate(_SIDES.items()):
            splits[layer._modules[projection]] = Split(side, consecutive(w[name][position] for w in everyones))
        _check_whole(name, layer, splits[layer.o_proj].width, splits[layer.k_proj].width)
    attentions = list(find_attentions(model, splits))
    align(attentions, team, uneven)
    for attention in attentions:
        for norm in attention.per_head_norms():
            sum_gradients(norm, team)
    return model


def process_group(group: dist.ProcessGroup | DeviceMesh | None) -> dist.ProcessGroup:
    if isinstance(group, DeviceMesh):
        if group.ndim != 1:
            raise ValueError(f'expected a mesh of one dimension, such as mesh["tp"], not of {group.ndim}')
        return group.get_group()
    if not dist.is_initialized():
        raise RuntimeError("tensor parallelism needs a process group: call init_process_group first")
    return dist.group.WORLD if group is None else group  # type: ignore[return-value]


def _local_width(projection: Any, side: str) -> int:
    weight = projection.weight.to_local() if isinstance(projection.weight, DTensor) else projection.weight
    return weight.shape[0 if side == "output" else 1]


def _check_whole(name: str, layer: nn.Module, output_width: int, key_width: int) -> None:
    config, head_dim = getattr(layer, "config", None), getattr(layer, "head_dim", None)
    if not isinstance(head_dim, int):
        raise HeadSplitError(f"{name or 'the model'} has no head_dim attribute, so its heads cannot be found")
    heads = getattr(config, "num_attention_heads", output_width // head_dim)
    if key_width % head_dim or output_width != heads * head_dim:
        raise HeadSplitError(
            f"{name or 'the model'}: the ranks' chunks add up to {key_width} key and {output_width} output features, "
            f"which is not {heads} whole heads of {head_dim}: the layer is not sharded, or its chunks drop features"
        )
