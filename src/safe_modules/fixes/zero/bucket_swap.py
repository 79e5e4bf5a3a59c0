from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import STAGE_1_AND_2

FIX = Fix(
    id="deepspeed.zero-bucket-swap",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="ZeRO-1 or ZeRO-2 with overlap_comm gives wrong gradients or NaN on a GPU, in some runs and not in others.",
    cause=(
        "Emptying a bucket resets the index of its buffer, so the swap that follows always picks the second buffer, "
        "which is refilled while another stream is still reducing it."
    ),
    remedy="Keep the index, so that the two buffers take turns.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7804",),
    relies_on=(
        Names(STAGE_1_AND_2, "IPGBucket", "index", new_in="0.17.2"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "ipg_buckets get_param_comm_dtype", new_in="0.17.2"),
    ),
    only_where_targets_exist=True,
)


@FIX.probe
def _forgets_its_buffer() -> bool:
    bucket = sys.modules[STAGE_1_AND_2].IPGBucket(index=1)
    bucket.clear()
    return bucket.index != 1


@FIX.wraps(STAGE_1_AND_2, "IPGBucket.clear", new_in="0.17.2")
def _clear(original: Callable[..., None], bucket: Any, /, *args: Any, **kwargs: Any) -> None:
    """Whether stock would have lost the race is unknown, so this counts as no intervention."""
    index = bucket.index
    original(bucket, *args, **kwargs)
    bucket.index = index


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_independent_p_g_buckets_and_remove_grads", "self", "param")
def _enqueue(original: Callable[..., None], optimizer: Any, /, param: Any, *args: Any, **kwargs: Any) -> None:
    """When one dtype's bucket is full, stock reduces those of all dtypes, but swaps only that one's buffers."""
    if len(optimizer.ipg_buckets) == 1:
        return original(optimizer, param, *args, **kwargs)
    filled = optimizer.ipg_buckets[optimizer.get_param_comm_dtype(param)]
    index = filled.index
    original(optimizer, param, *args, **kwargs)
    for bucket in optimizer.ipg_buckets.values() if filled.index != index else ():
        if bucket is not filled:
            bucket.index = 1 - bucket.index
