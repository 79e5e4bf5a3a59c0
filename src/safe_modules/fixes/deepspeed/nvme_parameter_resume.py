from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes.deepspeed import STAGE_3

ID = "deepspeed.nvme-parameter-resume"


def _load(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if optimizer.swap_optimizer or all(buffer is not None for buffer in optimizer.fp16_partitioned_groups_flat):
        return original(optimizer, *args, **kwargs)
    from safe_modules._deepspeed.nvme_partitions import drop_prefetched, hiding_groups_on_disk

    keeps_masters = kwargs.pop("load_from_fp32_weights", True)  # Otherwise stock would read the hidden groups.
    with hiding_groups_on_disk(optimizer) as hidden:
        original(optimizer, *args, **kwargs)
    for number in hidden:
        drop_prefetched(optimizer.fp16_groups[number])
        optimizer._partitioned_params_swap_out(number)
    if not keeps_masters:
        optimizer.refresh_fp32_params()
    fire(ID, f"wrote the restored weights of {len(hidden)} sub-groups to NVMe")


FIX = Fix(
    id=ID,
    symptom="With parameters on NVMe, load_checkpoint dies with \"'NoneType' object has no attribute 'data'\".",
    cause="It copies each sub-group into its buffer in memory, and one that lives on disk has none.",
    remedy="Write those sub-groups to their files, as the optimizer's step does.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/1858",),
    log_lines=("fp16_param.data.copy_(fp32_param.data)",),
    hooks=(Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._rigid_load_state_dict", _load, ("self", "state_dict")),),
)
