from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import PARTITIONS, STAGE_3

FIX = Fix(
    id="deepspeed.nvme-parameter-resume",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With parameters on NVMe, load_checkpoint dies with \"'NoneType' object has no attribute 'data'\".",
    cause="It copies each sub-group into its buffer in memory, and one that lives on disk has none.",
    remedy="Write those sub-groups to their files, as the optimizer's step does.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/1858",),
    log_lines=("fp16_param.data.copy_(fp32_param.data)",),
    relies_on=(
        *PARTITIONS,
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "swap_optimizer fp16_groups fp16_partitioned_groups fp16_partitioned_groups_flat "
            "fp16_partitioned_groups_flat_numel _partitioned_params_swap_out refresh_fp32_params",
        ),
    ),
)


@FIX.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._rigid_load_state_dict", "self", "state_dict")
def _load(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if optimizer.swap_optimizer or all(buffer is not None for buffer in optimizer.fp16_partitioned_groups_flat):
        return original(optimizer, *args, **kwargs)
    from safe_modules._deepspeed.nvme_partitions import drop_prefetched, hiding_groups_on_disk

    keeps_masters = kwargs.pop("load_from_fp32_weights", True)  # Otherwise stock would read the hidden groups.
    with no_way_back():
        with hiding_groups_on_disk(optimizer) as hidden:
            original(optimizer, *args, **kwargs)
        for number in hidden:
            drop_prefetched(optimizer.fp16_groups[number])
            optimizer._partitioned_params_swap_out(number)
        if not keeps_masters:
            optimizer.refresh_fp32_params()
    FIX.repaired(f"wrote the restored weights of {len(hidden)} sub-groups to NVMe")
