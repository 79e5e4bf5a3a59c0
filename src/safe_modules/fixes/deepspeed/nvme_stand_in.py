from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire, log_first
from safe_modules.fixes.deepspeed import ENGINE, STAGE_3

ID = "deepspeed.nvme-stand-in"


def _frozen_fragment(original: Callable[..., Any], engine: Any, /, param: Any) -> Any:
    from safe_modules._deepspeed import nvme_partitions

    # Older releases restore a fragment where nothing can be wrapped, and could not load a whole one.
    if not nvme_partitions.lives_on_disk(param) or not hasattr(engine, "_restore_frozen_param_fragment"):
        return original(engine, param)
    fire(ID, "saved a frozen parameter's partition from NVMe, rather than its stand-in")
    return nvme_partitions.read(param)


def _restore_fragment(original: Callable[..., None], engine: Any, /, param: Any, saved: Any) -> None:
    from safe_modules._deepspeed import nvme_partitions

    if hasattr(param, "ds_id") and not saved.dim():
        log_first(ID, "the checkpoint lacks the frozen parameters that were on NVMe, so they keep their present values")
    elif nvme_partitions.lives_on_disk(param):
        nvme_partitions.write(param, saved)
        fire(ID, "restored a frozen parameter's partition to NVMe")
    else:
        original(engine, param, saved)


def _set_local(original: Callable[..., None], optimizer: Any, /, value: Any, param: Any, *args: Any, **kw: Any) -> None:
    from safe_modules._deepspeed.nvme_partitions import at_true_size

    with at_true_size([param]) as is_stand_in:
        original(optimizer, value, param, *args, **kw)
    if is_stand_in:
        fire(ID, "compared a new value with its partition's size, rather than its stand-in's")


def _epilogue(original: Callable[..., None], optimizer: Any, /) -> None:
    if not optimizer.params_in_nvme_and_cpu or optimizer.offload_optimizer:
        return original(optimizer)
    from safe_modules._deepspeed.nvme_partitions import at_true_size

    with at_true_size(p for group in optimizer.fp16_groups for p in group if not p.requires_grad) as has_stand_ins:
        original(optimizer)
    if has_stand_ins:
        fire(ID, "gave a parameter that was frozen after initialize a zero gradient of its partition's size")


FIX = Fix(
    id=ID,
    symptom=(
        "With parameters on NVMe, checkpoints hold a single 1 in place of each frozen weight, and "
        "safe_set_local_fp32_param, or freezing a layer later, fails an assertion about the number of elements."
    ),
    cause="These paths take the one-element stand-in of a partition on disk for the partition.",
    remedy="Read and write the partition's file, and use its true size.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/1858",),
    hooks=(
        Hook(ENGINE, "DeepSpeedEngine._get_param_fragment_func", _frozen_fragment, ("self", "param")),
        Hook(
            ENGINE,
            "DeepSpeedEngine._restore_frozen_param_fragment",
            _restore_fragment,
            ("self", "param", "saved"),
            optional=True,
        ),
        Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.set_local_hp_param", _set_local, ("self", "value", "param")),
        Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.set_local_grad_for_param", _set_local, ("self", "value", "param")),
        Hook(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue", _epilogue),
    ),
)
