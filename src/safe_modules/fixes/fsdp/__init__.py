"""Training under FSDP1 and FSDP2: a rank holds only a shard, and yet each step is that of one process.

Hazards: FSDP1's shards are plain tensors, so torch's clip and scaler take them for whole ones. FSDP2 reduces on streams
of its own, and memory that one of them has freed may still be read.

Read `clipping` and `scaler` with `_shards`; `skipped_layers` with `_branches` and `_partial_sums`;
`optimizer_before_sharding` with `_replaced`; and `stale_weights` with `_gathered`, `_kept_units`, `_votes`,
`_unit_kinds`, `_listing`, `_freezing` and `_peers`. The others stand alone. Resuming FSDP is in `resume/`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Hook, Moment, Names

FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP2_PARAMETER = "torch.distributed.fsdp._fully_shard._fsdp_param"
FSDP2_UNIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group"


def _after_wrapping(listener: Callable[[Any], None], original: Any, unit: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.fsdp._shards import watch

    original(unit, *args, **kwargs)
    if watch(unit):
        listener(unit)


fsdp1_shards = Moment(
    (Hook(FSDP1, "FullyShardedDataParallel.__init__", _after_wrapping),),
    (
        Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle compute_device training_state"),
        Names(
            "torch.distributed.fsdp._flat_param",
            "FlatParamHandle",
            "flat_param uses_sharded_strategy _get_flat_param_offsets",
        ),
        Names("torch.distributed.fsdp._flat_param", "FlatParameter", "_params? _is_padding_mask?"),
    ),
)
"""`listener(unit)`, for a unit whose parameters are split between ranks. `_shards` knows them from then on."""
