"""accelerate's `save_state` and `load_state`: a save that is interrupted, and the numbering after a restart."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, accelerator_is_created, active_fixes, ranks_of_accelerator
from safe_modules.fixes.saves._writers import (
    enclosing_save,
    is_a_path,
    leave_to_stock,
    taking_part,
    warner,
    watch_writers,
    watched,
    writes_in_background,
)

MODULE = "accelerate.accelerator"

TORN = Fix(
    id="accelerate.torn-save-state",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom=(
        "A save_state that is killed or fills the disk loses the last checkpoint, or leaves new weights beside an "
        "old optimizer. A damaged file loads with no error."
    ),
    cause="Old checkpoints are deleted first, files are overwritten in place, and nothing records that a save ended.",
    remedy="Keep the old files until a manifest of the new ones is committed, rotate after that, and check on load.",
    log_lines=("Error while deserializing header:  && in load_state",),
    shared_lines=(
        "Error while deserializing header: ...ncomplete",
        "Error while deserializing header: HeaderTooSmall",
        "Error while deserializing header: header too small",
    ),
    relies_on=(
        *RANKS,
        Names(
            "accelerate.accelerator",
            "Accelerator",
            "_models _optimizers _schedulers _dataloaders _custom_objects _load_model_state_pre_hook step",
        ),
    ),
    acts_together=True,
)


@TORN.wraps(MODULE, "Accelerator.save_state", "self", "output_dir")
def _save_state(
    original: Callable[..., Any], accelerator: Any, /, output_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.saves import _accelerate_state, _saving

    write = functools.partial(original, accelerator, output_dir, *args, **kwargs)
    if accelerator.distributed_type.name == "XLA" or any(map(writes_in_background, accelerator._models)):
        leave_to_stock(TORN, "a save on XLA, or through one of DeepSpeed's background writers,")
        return write()
    if accelerator.project_configuration.automatic_checkpoint_naming:
        return _save_in_series(accelerator, lambda folder: original(accelerator, folder, *args, **kwargs))
    # Inside another save's folder, as from a Trainer's own method, these files are part of that save.
    if not is_a_path(output_dir) or not os.fspath(output_dir) or enclosing_save(os.path.join(output_dir, "file")):
        return write()
    together = _accelerate_state.is_sharded(accelerator)
    ranks, save = (
        taking_part(TORN, ranks_of_accelerator(accelerator), together),
        _save(accelerator, output_dir, together),
    )
    if together and (ranks.has_peers or ranks.size == 1):
        return _saving.save_together(save, watched(write), ranks)
    point = _accelerate_state.point_in_training(accelerator, save.folder)
    is_committer, on_each_node = (
        _accelerate_state.writes_shared_files(accelerator),
        accelerator.project_configuration.save_on_each_node,
    )
    return _saving.save_alone(
        save,
        point,
        watched(write),
        ranks,
        is_committer=is_committer,
        has_other_committers=on_each_node and ranks.size > 1,
    )


def _save(accelerator: Any, folder: Any, together: bool) -> Any:
    from pathlib import Path

    from safe_modules.fixes.saves._accelerate_state import is_sharded, last_files
    from safe_modules.fixes.saves._saving import Save

    signs = [f"random_states_{accelerator.process_index}.pkl"]
    return Save(
        Path(folder),
        "accelerate",
        TORN.id,
        active_fixes(),
        signs,
        last_files(accelerator, together),
        is_sharded(accelerator),
    )


def _save_in_series(accelerator: Any, write: Callable[[str], Any]) -> Any:
    """Stock has every rank make this call. It is given the folder's name, so that we choose what is deleted."""
    from safe_modules.fixes.saves import _accelerate_state, _disk, _saving
    from safe_modules.fixes.saves._folder import is_resumable

    project, parent = accelerator.project_configuration, _accelerate_state.series_folder(accelerator)
    ranks = taking_part(TORN, ranks_of_accelerator(accelerator), True)

    def choose_number() -> list[int]:
        number = _accelerate_state.upcoming_number(accelerator) if ranks.is_first else accelerator.save_iteration
        folder = parent / f"checkpoint_{number}"
        if (
            ranks.is_first
            and folder.is_dir()
            and _accelerate_state.is_spared(folder, project.total_limit)
            and is_resumable(folder)
        ):
            raise ValueError(
                f"Checkpoint directory {folder} already exists. Call load_state() to go on from the newest, or set "
                "project_configuration.iteration."
            )
        if project.total_limit is not None and accelerator.is_main_process:
            _accelerate_state.make_room(parent, project.total_limit, folder, TORN)
        return [number]

    def rotate() -> None:
        if project.total_limit is not None and accelerator.is_main_process:
            _accelerate_state.rotate(parent, project.total_limit, save.folder)

    (project.iteration,) = ranks.meet(choose_number, 1)
    save = _save(accelerator, parent / f"checkpoint_{project.iteration}", together=True)
    project.automatic_checkpoint_naming = False
    try:
        return _saving.save_together(save, watched(lambda: write(str(save.folder))), ranks, rotate)
    except Exception as error:
        if project.total_limit == 1 and _disk.may_be_full(error) and _accelerate_state.next_number(parent):
            _disk.with_advice(error, f"checkpoint in {parent}", TORN.id)
        raise
    finally:
        project.automatic_checkpoint_naming = True
        _accelerate_state.note_number(accelerator)


@TORN.wraps(MODULE, "Accelerator.load_state", "self", "input_dir")
def _load_state(
    original: Callable[..., Any], accelerator: Any, /, input_dir: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules.fixes.saves import _accelerate_state, _loading
    from safe_modules.fixes.saves._folder import ACCELERATE_SERIES

    project = accelerator.project_configuration
    is_automatic = input_dir is None and project.automatic_checkpoint_naming
    if accelerator.distributed_type.name == "XLA" or not (is_automatic or is_a_path(input_dir)):
        return original(accelerator, input_dir, *args, **kwargs)
    ranks, warn = (
        taking_part(TORN, ranks_of_accelerator(accelerator), _accelerate_state.is_sharded(accelerator)),
        warner(TORN),
    )

    def is_checked(name: str) -> bool:
        return _accelerate_state.is_read(accelerator, name) and (
            is_automatic or not _accelerate_state.was_pruned(accelerator, input_dir, name)
        )

    load = _loading.Load(ranks, warn, is_checked, bool(accelerator._load_model_state_pre_hook))

    def load_from(folder: Any) -> Any:
        _loading.check_random_state(Path(folder), f"random_states_{ranks.rank}.pkl", warn)
        _loading.check_age_of_random_state(Path(folder), ranks.rank, warn)
        return original(accelerator, folder, *args, **kwargs)

    if not is_automatic:
        with load.named_while_reading(named := Path(os.path.expanduser(input_dir))) as folder:
            return load_from(os.path.expanduser(input_dir) if folder == named else str(folder))
    # Nodes that each have a copy, and do not meet, would not all pass over the same checkpoint.
    sees_the_same = ranks.has_peers or ranks.size == 1 or not project.save_on_each_node
    newest = load.newest(_accelerate_state.series_folder(accelerator), ACCELERATE_SERIES, may_pass_damage=sees_the_same)
    if newest is None and not os.listdir(_accelerate_state.series_folder(accelerator)):
        return original(accelerator, input_dir, *args, **kwargs)  # Scripts catch its own error, and start afresh.
    if newest is None:
        raise FileNotFoundError(f"{_accelerate_state.series_folder(accelerator)} holds no whole checkpoint")
    return load_from(str(newest))


@TORN.on(accelerator_is_created)
def _announce(accelerator: Any) -> None:
    ranks_of_accelerator(accelerator).announce(TORN.id)


watch_writers(TORN)


NUMBERING = Fix(
    id="accelerate.save-numbering",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom=(
        'After a restart, save_state raises "Checkpoint directory ... already exists", or with total_limit deletes '
        "each new checkpoint as the oldest."
    ),
    cause="load_state leaves the counter of automatic checkpoint names at 0.",
    remedy="After a load, set it past the newest whole checkpoint.",
    links=("https://github.com/huggingface/accelerate/issues/3306",),
    log_lines=("Checkpoint directory ... already exists. Please manually override",),
)


@NUMBERING.wraps(MODULE, "Accelerator.load_state")
def _note_loaded_number(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(accelerator, *args, **kwargs)
    if accelerator.project_configuration.automatic_checkpoint_naming:
        from safe_modules.fixes.saves._accelerate_state import next_number, series_folder

        number = next_number(series_folder(accelerator))
        if number > accelerator.project_configuration.iteration:
            accelerator.project_configuration.iteration = number
            NUMBERING.repaired(f"save_state goes on from checkpoint_{number}, rather than numbering from 0 again")
    return result
