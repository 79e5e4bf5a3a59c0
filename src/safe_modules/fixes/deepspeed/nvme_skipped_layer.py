from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import PARTITIONS, STAGE_3

FIX = Fix(
    id="deepspeed.nvme-skipped-layer",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With parameters on NVMe, a step that skips a layer brings that layer's old weights back.",
    cause="The step updates a partition that was prefetched into a swap buffer there, and not in its file.",
    remedy="Release such a buffer first, so that the update goes to the file.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    relies_on=(*PARTITIONS, Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "fp16_groups")),
)


@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._partitioned_params_swap_out", "self", "i")
def _swap_out(original: Callable[..., None], optimizer: Any, /, i: int, *args: Any, **kwargs: Any) -> None:
    from safe_modules._deepspeed.nvme_partitions import drop_prefetched

    if drop_prefetched(optimizer.fp16_groups[i]):
        FIX.repaired("kept the new weights of a layer that this step skipped, which DeepSpeed would not write to NVMe")
    original(optimizer, i, *args, **kwargs)
