from __future__ import annotations

import contextvars
import functools
import os
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._checkpoints import leave_to_stock, taking_part, warner, writes_in_background
from safe_modules.fixes._shared import (
    RANKS,
    accelerator_is_created,
    active_fixes,
    ranks_of_accelerator,
)

MODULE = "accelerate.accelerator"

FIX = Fix(
    id="accelerate.torn-save-state",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom=(
        "A save_state that is killed or fills the disk loses the last checkpoint, or leaves new weights beside an "
        "old optimizer. A damaged file loads with no error."
    ),
    cause="Old checkpoints are deleted first, files are overwritten in place, and nothing records that a save ended.",
    remedy="Keep the old files until a manifest of the new ones is committed, rotate after that, and check on load.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    relies_on=(
        *RANKS,
        Names(
            "accelerate.accelerator",
            "Accelerator",
            "_models _optimizers _schedulers _dataloaders _custom_objects _load_model_state_pre_hook step",
        ),
    ),
    acts_together=True,
    no_diff_because="The commit protocol and the manifest take several hundred lines.",
)


# While a rank that the main rank does not wait for is saving: what commits its files.
_commit_own_files: contextvars.ContextVar[Any] = contextvars.ContextVar("commit_own_files", default=None)


@FIX.wraps(MODULE, "Accelerator.save_state", "self", "output_dir")
def _save_state(
    original: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules._saves import accelerate_state as state
    from safe_modules._saves import saving

    if accelerator.distributed_type.name == "XLA" or any(map(writes_in_background, accelerator._models)):
        leave_to_stock(FIX, "a save on XLA, or through one of DeepSpeed's background writers,")
        return original(accelerator, output_dir, *args, **kwargs)
    if accelerator.project_configuration.automatic_checkpoint_naming:
        return _save_in_series(accelerator, lambda folder: original(accelerator, folder, *args, **kwargs))
    write = functools.partial(original, accelerator, output_dir, *args, **kwargs)
    if output_dir is None:
        return write()
    together = state.is_sharded(accelerator)
    ranks = taking_part(FIX, ranks_of_accelerator(accelerator), together)
    save = saving.Save(Path(output_dir), "accelerate", active_fixes(), state.last_files(accelerator, together))
    if together:
        return saving.save_together(save, write, ranks)
    if state.writes_shared_files(accelerator):
        return saving.save_alone(save, state.point_in_training(accelerator), write, ranks)
    token = _commit_own_files.set(
        functools.partial(saving.save_rank_files, save, state.point_in_training(accelerator), ranks)
    )
    try:
        return write()
    finally:
        _commit_own_files.reset(token)


def _save_in_series(accelerator: Any, write: Callable[[str], Any]) -> Any:
    """Stock has every rank make this call. It is given the folder's name, so that it deletes nothing first."""
    from safe_modules._saves import accelerate_state as state
    from safe_modules._saves import saving
    from safe_modules._saves.folder import resumable

    project, parent = accelerator.project_configuration, state.series_folder(accelerator)
    ranks = taking_part(FIX, ranks_of_accelerator(accelerator), True)
    # Rotation goes by number, so a new checkpoint must not count as the oldest. Node-local disks may differ in this.
    first_free = 0 if project.total_limit is None else max(ranks.gather(lambda: state.next_number(parent)))
    project.iteration = max(first_free, *ranks.gather(lambda: accelerator.save_iteration))
    folder = parent / f"checkpoint_{project.iteration}"
    if all(ranks.gather(lambda: folder.is_dir() and bool(resumable(folder)))):
        raise ValueError(
            f"Checkpoint directory {folder} already exists. Call load_state() to go on from the newest, or set "
            "project_configuration.iteration."
        )
    save = saving.Save(folder, "accelerate", active_fixes(), state.last_files(accelerator, together=True))
    project.automatic_checkpoint_naming = False
    try:
        result = saving.save_together(save, lambda: write(str(folder)), ranks)
    finally:
        project.automatic_checkpoint_naming = True
    if project.total_limit is not None:
        ranks.gather(lambda: state.rotate(parent, project.total_limit, folder) if accelerator.is_main_process else None)
    return result


@FIX.wraps("accelerate.checkpointing", "save_accelerator_state", "output_dir")
def _save_files(original: Callable[..., Any], /, output_dir: Any, *args: Any, **kwargs: Any) -> Any:
    from pathlib import Path

    if (commit := _commit_own_files.get()) is None:
        return original(output_dir, *args, **kwargs)
    commit(lambda private: original(private, *args, **kwargs))
    return Path(output_dir)


@FIX.wraps(MODULE, "Accelerator.load_state", "self", "input_dir")
def _load_state(
    original: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules._saves import accelerate_state as state
    from safe_modules._saves import loading
    from safe_modules._saves.folder import ACCELERATE_SERIES

    is_automatic = input_dir is None and accelerator.project_configuration.automatic_checkpoint_naming
    if accelerator.distributed_type.name == "XLA" or (input_dir is None and not is_automatic):
        return original(accelerator, input_dir, *args, **kwargs)
    ranks, warn = taking_part(FIX, ranks_of_accelerator(accelerator), state.is_sharded(accelerator)), warner(FIX)
    if is_automatic:
        input_dir = loading.newest_whole(state.series_folder(accelerator), ACCELERATE_SERIES, ranks, warn)
        if input_dir is None:
            raise FileNotFoundError(f"{state.series_folder(accelerator)} holds no whole checkpoint")
    folder = loading.whole_version(Path(os.path.expanduser(input_dir)), ranks, warn)
    loading.check(folder, functools.partial(state.is_read, accelerator), ranks, warn)
    ranks.gather(lambda: loading.check_rank_files(folder, ranks, warn))
    return original(accelerator, str(folder), *args, **kwargs)


@FIX.on(accelerator_is_created)
def _announce(accelerator: Any) -> None:
    ranks_of_accelerator(accelerator).announce(FIX.id)
