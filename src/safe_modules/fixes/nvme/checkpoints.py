"""Saving and loading a job whose parameters or optimizer are on NVMe."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.zero import ENGINE, PARTITIONS, STAGE_3

OPTIMIZER = Fix(
    id="deepspeed.nvme-optimizer-resume",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With the optimizer on NVMe, a resumed run silently starts Adam afresh, and some weights are lost.",
    cause="load_checkpoint copies the swap files back, but skips the ZeRO shard that says what they are.",
    remedy="Read the shard, attach the moments to their files, and restore the sub-groups that are too small to swap.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    relies_on=(
        *RANKS,
        Names(
            ENGINE,
            "DeepSpeedEngine",
            "_load_checkpoint _get_all_zero_checkpoints seq_dp_world_size loaded_checkpoint_dp_world_size "
            "use_node_local_storage",
        ),
        Names(ENGINE, "", "dp_index_to_str", new_in="0.18"),
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "swap_optimizer reset_swap_buffers dp_process_group fp32_partitioned_groups_flat "
            "fp16_partitioned_groups_flat_numel optimizer_swapper _swappable_optimizer_subgroup "
            "_set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "_move_state_to_backup_optimizer", new_in="0.20.2"),
        Names(
            "deepspeed.runtime.swap_tensor.optimizer_utils",
            "OptimizerSwapper",
            "purge_state swap_params_info swap_folder swap_element_size _io_aligned_numel",
        ),
        Names("deepspeed.runtime.swap_tensor.optimizer_utils", "OptimizerStateSwapInfo", "add_state_tensors"),
    ),
    acts_together=True,
)


@OPTIMIZER.wraps(ENGINE, "DeepSpeedEngine.load_checkpoint")
def _load_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(engine.optimizer, "swap_optimizer", False):
        return original(engine, *args, **kwargs)
    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.nvme._optimizer import restore

    optimizer, load_model, read_swap_files = (
        engine.optimizer,
        engine._load_checkpoint,
        engine.optimizer.reset_swap_buffers,
    )
    ranks = Ranks.of(optimizer.dp_process_group)
    if not ranks.all_have(OPTIMIZER.id):
        return original(engine, *args, **kwargs)
    request: dict[str, Any] = {}

    def note_request(load_dir: str, tag: Any, *others: Any, **options: Any) -> Any:
        request.update(options, folder=load_dir, tag=tag)  # Only here has stock looked up the latest tag.
        return load_model(load_dir, tag, *others, **options)

    def restore_and_read() -> None:
        if not request["load_module_only"]:
            with ranks.failing_together():
                restore(engine, request["folder"], request["tag"], request["load_optimizer_states"])
            OPTIMIZER.repaired(
                f"restored the optimizer's moments, step count and small sub-groups from {request['folder']}"
            )
        read_swap_files()

    with (
        shadowed(engine, "_load_checkpoint", note_request),
        shadowed(optimizer, "reset_swap_buffers", restore_and_read),
    ):
        return original(engine, *args, **kwargs)


@OPTIMIZER.probe
def _is_unrepaired() -> bool:
    """The method is the one that our diff adds."""
    return not hasattr(sys.modules[STAGE_3].DeepSpeedZeroOptimizer_Stage3, "load_nvme_optimizer_states")


OPTIMIZER.probed_module = STAGE_3


PARAMETER = Fix(
    id="deepspeed.nvme-parameter-resume",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With parameters on NVMe, load_checkpoint dies with \"'NoneType' object has no attribute 'data'\".",
    cause="It copies each sub-group into its buffer in memory, and one that lives on disk has none.",
    remedy="Write those sub-groups to their files, as the optimizer's step does.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/1858",),
    log_lines=("fp16_param.data.copy_(fp32_param.data) && nvme",),
    shared_lines=("fp16_param.data.copy_(fp32_param.data)",),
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


@PARAMETER.wraps(STAGE_3, "DeepSpeedZeroOptimizer_Stage3._rigid_load_state_dict", "self", "state_dict")
def _load(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    if optimizer.swap_optimizer or all(buffer is not None for buffer in optimizer.fp16_partitioned_groups_flat):
        return original(optimizer, *args, **kwargs)
    from safe_modules.fixes.nvme._partitions import drop_prefetched, hiding_groups_on_disk

    keeps_masters = kwargs.pop("load_from_fp32_weights", True)  # Otherwise stock would read the hidden groups.
    with no_way_back():
        with hiding_groups_on_disk(optimizer) as hidden:
            original(optimizer, *args, **kwargs)
        for number in hidden:
            drop_prefetched(optimizer.fp16_groups[number])
            optimizer._partitioned_params_swap_out(number)
        if not keeps_masters:
            optimizer.refresh_fp32_params()
    PARAMETER.repaired(f"wrote the restored weights of {len(hidden)} sub-groups to NVMe")


SAVE_TWICE = Fix(
    id="deepspeed.nvme-save-twice",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With the optimizer on NVMe, saving a tag again raises FileExistsError, and leaves a mixture of two steps.",
    cause="The new shards are written first, and the swap files are then copied to a folder that must not exist.",
    remedy="Remove the rank's old swap files before the copy.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    log_lines=("File exists: '...offloaded_tensors",),
    relies_on=(
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "swap_optimizer"),
        Names(ENGINE, "DeepSpeedEngine", "use_node_local_storage"),
        Names(ENGINE, "", "dp_index_to_str", new_in="0.18"),
    ),
)


@SAVE_TWICE.wraps(ENGINE, "DeepSpeedEngine._save_zero_checkpoint", "self", "save_path", "tag")
def _save_zero_checkpoint(
    original: Callable[..., None], engine: Any, /, save_path: str, tag: Any, *args: Any, **kwargs: Any
) -> None:
    original(engine, save_path, tag, *args, **kwargs)
    if getattr(engine.optimizer, "swap_optimizer", False):
        import shutil

        from safe_modules.fixes.nvme._optimizer import swap_files

        folder = swap_files(engine, save_path, tag)
        if folder.name.startswith("rank") and folder.is_dir():  # One that all ranks share may be another's, just now.
            shutil.rmtree(folder)
            SAVE_TWICE.repaired(
                f"replaced the NVMe files of an earlier save in {folder}, where DeepSpeed raises FileExistsError"
            )
