from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import (
    RANKS,
)
from safe_modules.fixes.deepspeed import ENGINE, STAGE_3

FIX = Fix(
    id="deepspeed.nvme-optimizer-resume",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With the optimizer on NVMe, a resumed run silently starts Adam afresh, and some weights are lost.",
    cause="load_checkpoint copies the swap files back, but skips the ZeRO shard that says what they are.",
    remedy="Read the shard, attach the moments to their files, and restore the sub-groups that are too small to swap.",
    affected="deepspeed 0.17.2 to 0.20.3, at least; tested on 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    relies_on=(
        *RANKS,
        Names(
            ENGINE,
            "DeepSpeedEngine",
            "_load_checkpoint _get_all_zero_checkpoints seq_dp_world_size loaded_checkpoint_dp_world_size "
            "use_node_local_storage",
        ),
        Names(ENGINE, "", "dp_index_to_str", new_in="0.20.3"),
        Names(
            STAGE_3,
            "DeepSpeedZeroOptimizer_Stage3",
            "swap_optimizer reset_swap_buffers dp_process_group fp32_partitioned_groups_flat "
            "fp16_partitioned_groups_flat_numel optimizer_swapper _swappable_optimizer_subgroup "
            "_set_fp32_optimizer_param_groups _clear_fp32_optimizer_param_groups",
        ),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "_move_state_to_backup_optimizer", new_in="0.20.3"),
        Names(
            "deepspeed.runtime.swap_tensor.optimizer_utils",
            "OptimizerSwapper",
            "purge_state swap_params_info swap_folder swap_element_size _io_aligned_numel",
        ),
        Names("deepspeed.runtime.swap_tensor.optimizer_utils", "OptimizerStateSwapInfo", "add_state_tensors"),
    ),
    acts_together=True,
)


@FIX.wraps(ENGINE, "DeepSpeedEngine.load_checkpoint")
def _load_checkpoint(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(engine.optimizer, "swap_optimizer", False):
        return original(engine, *args, **kwargs)
    from safe_modules._deepspeed.nvme_optimizer import restore
    from safe_modules._runtime.ranks import Ranks

    optimizer, load_model, read_swap_files = (
        engine.optimizer,
        engine._load_checkpoint,
        engine.optimizer.reset_swap_buffers,
    )
    ranks = Ranks.of(optimizer.dp_process_group)
    if not ranks.all_have(FIX.id):
        return original(engine, *args, **kwargs)
    request: dict[str, Any] = {}

    def note_request(load_dir: str, tag: Any, *others: Any, **options: Any) -> Any:
        request.update(options, folder=load_dir, tag=tag)  # Only here has stock looked up the latest tag.
        return load_model(load_dir, tag, *others, **options)

    def restore_and_read() -> None:
        if not request["load_module_only"]:
            with ranks.failing_together():
                restore(engine, request["folder"], request["tag"], request["load_optimizer_states"])
            FIX.repaired(f"restored the optimizer's moments, step count and small sub-groups from {request['folder']}")
        read_swap_files()

    with (
        shadowed(engine, "_load_checkpoint", note_request),
        shadowed(optimizer, "reset_swap_buffers", restore_and_read),
    ):
        return original(engine, *args, **kwargs)


@FIX.probe
def _is_unrepaired() -> bool:
    """The method is the one that our diff adds."""
    return not hasattr(sys.modules[STAGE_3].DeepSpeedZeroOptimizer_Stage3, "load_nvme_optimizer_states")


FIX.probed_module = STAGE_3
