"""Row-wise linear layers: an input whose width the ranks do not divide, and a bias that gets lost."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.fixes.tp._sharding import (
    HOOKED,
    PLAIN_SINCE,
    WRAPPED_SINCE,
    Sharded,
    accept_uneven_widths,
    torch_shards,
    transformers_shards,
)

TORCH_WIDTH = Fix(
    id="torch.rowwise-uneven-width",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="After parallelize_module, an MLP whose width the ranks do not divide raises 'same reduction dim'.",
    cause="RowwiseParallel takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    links=("https://github.com/pytorch/pytorch/issues/150336",),
    log_lines=(
        "a and b must have same reduction dim && distributed/tensor/ && !transformers/",
        "a and b must have same reduction dim && RowwiseParallel && !transformers/",
    ),
    shared_lines=("a and b must have same reduction dim",),
)


TORCH_WIDTH.on(torch_shards)(functools.partial(accept_uneven_widths, TORCH_WIDTH))


WIDTH = Fix(
    id="transformers.tp-uneven-width",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With tp_plan=\"auto\", an MLP whose width the ranks do not divide raises 'must have same reduction dim'.",
    cause="The row-wise style takes its input's full width to be the local width times the ranks.",
    remedy="Wrap the input as a DTensor of the layer's own width first.",
    log_lines=(
        "a and b must have same reduction dim && tp_plan",
        "a and b must have same reduction dim && distributed/tensor/ && transformers/models/",
    ),
    shared_lines=("a and b must have same reduction dim",),
    only_where_targets_exist=True,
)


WIDTH.on(transformers_shards(until=PLAIN_SINCE).or_(transformers_shards(WRAPPED_SINCE, until="5.21")))(
    functools.partial(accept_uneven_widths, WIDTH)
)


@WIDTH.wraps(
    HOOKED, "get_tensor_shard", "param", "empty_param", "device_mesh", "rank", "dim", gone_in="5", only_in_range=True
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
    WIDTH.repaired(f"gave rank {rank} an empty chunk of a weight whose {width} features do not reach it")
    return empty_param.new_empty(empty_param.narrow(dim, 0, 0).shape, device="cpu")


LOST_BIAS = Fix(
    id="transformers.tp-lost-bias",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom='After one forward with tp_plan="auto", the biases of row-wise layers are missing from saved models.',
    cause="The row-wise style takes the bias off its module, to add it after the all-reduce, and never puts it back.",
    remedy="Hide the bias from the style during the forward, and add it after the all-reduce ourselves.",
    only_where_targets_exist=True,
)


@LOST_BIAS.on(transformers_shards(until=WRAPPED_SINCE))
def _keep_biases(sharded: Sharded) -> None:
    from safe_modules.nn._tp.rowwise import keep_bias

    for module, style in sharded.styles.items():
        is_rowwise = type(style).__name__.startswith("RowwiseParallel") and getattr(style, "use_dtensor", True)
        if is_rowwise and module._parameters.get("bias") is not None:
            keep_bias(module, may_widen=not sys.modules["transformers"].__version__.startswith("4.55."))
            LOST_BIAS.repaired("kept the biases of row-wise layers among the model's parameters")
