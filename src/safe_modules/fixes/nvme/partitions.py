"""Code that takes a partition's stand-in, or its stale copy on disk, for its data."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import ENGINE, PARTITIONS, STAGE_3

STAND_IN = Fix(
    id="deepspeed.nvme-stand-in",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        "With parameters on NVMe, checkpoints hold a single 1 in place of each frozen weight, and "
        "safe_set_local_fp32_param, or freezing a layer later, fails an assertion about the number of elements."
    ),
    cause="These paths take the one-element stand-in of a partition on disk for the partition.",
    remedy="Read and write the partition's file, and use its true size.",
    log_lines=("Number of elements do not match: ... != ",),
    links=("https://github.com/deepspeedai/DeepSpeed/issues/1858",),
    relies_on=(
        *PARTITIONS,
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "fp16_groups params_in_nvme_and_cpu offload_optimizer averaged_gradients device",
        ),
    ),
)


@STAND_IN.wraps(ENGINE, "DeepSpeedEngine._get_param_fragment_func", "self", "param")
def _frozen_fragment(original: Callable[..., Any], engine: Any, /, param: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.nvme import _partitions

    # Older releases restore a fragment where nothing can be wrapped, and could not load a whole one.
    if not _partitions.lives_on_disk(param) or not hasattr(engine, "_restore_frozen_param_fragment"):
        return original(engine, param, *args, **kwargs)
    STAND_IN.repaired("saved the weights of a frozen parameter on NVMe, where DeepSpeed saves a single 1")
    with no_way_back():  # Stock would save the stand-in.
        return _partitions.read(param)


@STAND_IN.wraps(ENGINE, "DeepSpeedEngine._restore_frozen_param_fragment", "self", "param", "saved", new_in="0.20.3")
def _restore_fragment(
    original: Callable[..., None], engine: Any, /, param: Any, saved: Any, *args: Any, **kwargs: Any
) -> None:
    from safe_modules.fixes.nvme import _partitions

    if hasattr(param, "ds_id") and not saved.dim():
        STAND_IN.warn(
            "the checkpoint lacks the frozen parameters that were on NVMe, so they keep their present values. "
            "Load them from the original model."
        )
    elif _partitions.lives_on_disk(param):
        with no_way_back():
            _partitions.write(param, saved)
        STAND_IN.repaired("restored the weights of a frozen parameter on NVMe")
    else:
        original(engine, param, saved, *args, **kwargs)


@STAND_IN.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.set_local_grad_for_param", "self", "value", "param")
@STAND_IN.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.set_local_hp_param", "self", "value", "param")
def _set_local(
    original: Callable[..., None], optimizer: Any, /, value: Any, param: Any, *args: Any, **kwargs: Any
) -> None:
    from safe_modules.fixes.nvme._partitions import at_true_size

    with at_true_size([param]) as is_stand_in:
        original(optimizer, value, param, *args, **kwargs)
    if is_stand_in:
        STAND_IN.repaired(
            "worked around a DeepSpeed size check that fails for parameters on NVMe. No action is needed."
        )


@STAND_IN.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3.independent_gradient_partition_epilogue")
def _epilogue(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if not optimizer.params_in_nvme_and_cpu or optimizer.offload_optimizer:
        return original(optimizer, *args, **kwargs)
    from safe_modules.fixes.nvme._partitions import at_true_size

    with at_true_size(p for group in optimizer.fp16_groups for p in group if not p.requires_grad) as has_stand_ins:
        original(optimizer, *args, **kwargs)
    if has_stand_ins:
        for gradients in filter(
            None, optimizer.averaged_gradients.values()
        ):  # Stock makes the zeros where the stand-in is.
            gradients[:] = [gradient.to(optimizer.device) for gradient in gradients]
        STAND_IN.repaired("gave a parameter that was frozen after initialize a zero gradient, where DeepSpeed raises")


SKIPPED = Fix(
    id="deepspeed.nvme-skipped-layer",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="With parameters on NVMe, a step that skips a layer brings that layer's old weights back.",
    cause="The step updates a partition that was prefetched into a swap buffer there, and not in its file.",
    remedy="Release such a buffer first, so that the update goes to the file.",
    relies_on=(*PARTITIONS, Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "fp16_groups")),
)


@SKIPPED.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._partitioned_params_swap_out", "self", "i")
def _swap_out(original: Callable[..., None], optimizer: Any, /, i: int, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.nvme._partitions import drop_prefetched

    if drop_prefetched(optimizer.fp16_groups[i]):
        SKIPPED.repaired(
            "kept the new weights of a layer that this step skipped, which DeepSpeed would not write to NVMe"
        )
    original(optimizer, i, *args, **kwargs)
