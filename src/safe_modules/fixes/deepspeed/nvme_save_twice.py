from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes.deepspeed import ENGINE

ID = "deepspeed.nvme-save-twice"


def _save_zero_checkpoint(original: Callable[..., None], engine: Any, /, save_path: str, tag: Any) -> None:
    original(engine, save_path, tag)
    if getattr(engine.optimizer, "swap_optimizer", False):
        import shutil

        from safe_modules._deepspeed.nvme_optimizer import swap_files

        folder = swap_files(engine, save_path, tag)
        if folder.name.startswith("rank") and folder.is_dir():  # One that all ranks share may be another's, just now.
            shutil.rmtree(folder)
            fire(ID, f"replaced the swap files in {folder}")


FIX = Fix(
    id=ID,
    symptom="With the optimizer on NVMe, saving a tag again raises FileExistsError, and leaves a mixture of two steps.",
    cause="The new shards are written first, and the swap files are then copied to a folder that must not exist.",
    remedy="Remove the rank's old swap files before the copy.",
    affected="deepspeed 0.20.3",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7549",),
    log_lines=("File exists: '...offloaded_tensors",),
    hooks=(Hook(ENGINE, "DeepSpeedEngine._save_zero_checkpoint", _save_zero_checkpoint, ("self", "save_path", "tag")),),
)
