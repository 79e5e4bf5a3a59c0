from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    TRANSFORMERS_4,
    accept_uneven_widths,
    transformers_4_shards,
)

FIX = Fix(
    id="transformers.tp-uneven-width",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With tp_plan=\"auto\", an MLP whose width the ranks do not divide raises 'must have same reduction dim'.",
    cause="The row-wise style takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    log_lines=("a and b must have same reduction dim",),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)


FIX.on(transformers_4_shards)(functools.partial(accept_uneven_widths, FIX))


@FIX.wraps(
    TRANSFORMERS_4,
    "get_tensor_shard",
    "param",
    "empty_param",
    "device_mesh",
    "rank",
    "dim",
    gone_in="5",
)
def _get_tensor_shard(
    original: Callable[..., Any],
    /,
    param: Any,
    empty_param: Any,
    device_mesh: Any,
    rank: int,
    dim: int,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """For a rank whose chunk is empty, stock asks a lazily read weight for a `shape` that it does not have."""
    width = empty_param.shape[dim]
    if hasattr(param, "shape") or rank * -(-width // device_mesh.size()) < width:
        return original(param, empty_param, device_mesh, rank, dim, *args, **kwargs)
    FIX.repaired(f"gave rank {rank} an empty chunk of a weight whose {width} features do not reach it")
    return empty_param.new_empty(empty_param.narrow(dim, 0, 0).shape, device="cpu")
