from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import ENGINE, STAGE_3

FIX = Fix(
    id="deepspeed.nvme-save-twice",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="With the optimizer on NVMe, saving a tag again raises FileExistsError, and leaves a mixture of two steps.",
    cause="The new shards are written first, and the swap files are then copied to a folder that must not exist.",
    remedy="Remove the rank's old swap files before the copy.",
    affected="deepspeed 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    log_lines=("File exists: '...offloaded_tensors",),
    relies_on=(
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "swap_optimizer"),
        Names(ENGINE, "DeepSpeedEngine", "use_node_local_storage"),
        Names(ENGINE, "", "dp_index_to_str", new_in="0.20.3"),
    ),
)


@FIX.wraps(ENGINE, "DeepSpeedEngine._save_zero_checkpoint", "self", "save_path", "tag")
def _save_zero_checkpoint(
    original: Callable[..., None], engine: Any, /, save_path: str, tag: Any, *args: Any, **kwargs: Any
) -> None:
    original(engine, save_path, tag, *args, **kwargs)
    if getattr(engine.optimizer, "swap_optimizer", False):
        import shutil

        from safe_modules._deepspeed.nvme_optimizer import swap_files

        folder = swap_files(engine, save_path, tag)
        if folder.name.startswith("rank") and folder.is_dir():  # One that all ranks share may be another's, just now.
            shutil.rmtree(folder)
            FIX.repaired(
                f"replaced the NVMe files of an earlier save in {folder}, where DeepSpeed raises FileExistsError"
            )
