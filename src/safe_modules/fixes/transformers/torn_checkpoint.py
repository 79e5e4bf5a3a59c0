from __future__ import annotations

import contextvars
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._checkpoints import leave_to_stock, taking_part, warner, writes_in_background
from safe_modules.fixes._shared import (
    RANKS,
    active_fixes,
    ranks_of_trainer,
    trainer_is_created,
)

TRAINER, UTILS = "transformers.trainer", "transformers.trainer_utils"

FIX = Fix(
    id="transformers.torn-checkpoint",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom=(
        'After a kill during a save, resume_from_checkpoint=True raises "Can\'t find a valid checkpoint" or misses '
        "trainer_state.json, or silently diverges. A damaged file loads with no error."
    ),
    cause="Folders are trusted by their names, and the main rank rotates before the other ranks have written.",
    remedy="Commit a manifest once every rank has written, rotate after that, pass over torn folders, check on load.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=(
        "https://github.com/huggingface/transformers/issues/35525",
        "https://github.com/huggingface/transformers/issues/35782",
        "https://github.com/huggingface/transformers/issues/40790",
    ),
    log_lines=("No such file or directory: '...trainer_state.json", "Can't find a valid checkpoint at"),
    relies_on=(
        *RANKS,
        Names("transformers.trainer", "Trainer", "_get_output_dir"),
        Names(TRAINER, "", "is_torch_xla_available is_sagemaker_mp_enabled"),
    ),
    acts_together=True,
    no_diff_because="The commit protocol and the manifest take several hundred lines.",
)


_after_commit: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("after_commit", default=None)
_on_signal = contextvars.ContextVar("on_signal", default=False)


def _has_its_own_ranks() -> bool:
    trainer = sys.modules[TRAINER]
    return trainer.is_torch_xla_available() or trainer.is_sagemaker_mp_enabled()


@FIX.wraps(TRAINER, "Trainer._save_checkpoint", "self", "model", "trial")
def _save_checkpoint(
    original: Callable[..., Any], trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules._saves.saving import Save, save_together

    write = functools.partial(original, trainer, model, trial, *args, **kwargs)
    world_size = trainer.args.world_size
    if _has_its_own_ranks() or writes_in_background(trainer.model_wrapped) or (_on_signal.get() and world_size > 1):
        leave_to_stock(FIX, "a save on XLA or SageMaker, through a background writer, or by each rank on a signal,")
        return write()
    if not (ranks := ranks_of_trainer(trainer.args)).all_have(FIX.id, have_met=trainer.state.global_step > 0):
        return write()
    folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    others = range(1, 1 if trainer.args.save_only_model else world_size)
    save = Save(
        folder, "trainer", active_fixes(), ["trainer_state.json", *(f"rng_state_{rank}.pth" for rank in others)]
    )
    postponed: list[Callable[[], object]] = []
    token = _after_commit.set(postponed)
    try:
        result = save_together(save, write, ranks)
    finally:
        _after_commit.reset(token)
    for call in postponed:
        call()
    return result


@FIX.wraps(UTILS, "rotate_checkpoints", new_in="5.27.1")
@FIX.wraps(TRAINER, "Trainer._rotate_checkpoints", gone_in="5")
@FIX.wraps(TRAINER, "Trainer._push_from_checkpoint")
def _postpone(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if (postponed := _after_commit.get()) is None:
        return original(*args, **kwargs)
    postponed.append(functools.partial(original, *args, **kwargs))


@FIX.wraps("transformers.trainer_jit_checkpoint", "CheckpointManager.execute_jit_checkpoint", new_in="5.27.1")
def _save_on_signal(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    context = contextvars.copy_context()
    context.run(_on_signal.set, True)
    context.run(original, *args, **kwargs)


@FIX.wraps(UTILS, "sort_checkpoints", new_in="5.27.1")
@FIX.wraps(TRAINER, "Trainer._sorted_checkpoints", gone_in="5")
def _torn_first(original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
    """Rotation deletes from the front, and must never keep a torn folder in place of a whole one."""
    from pathlib import Path

    from safe_modules._saves.folder import versions

    return sorted(original(*args, **kwargs), key=lambda path: bool(versions(Path(path)) and os.listdir(path)))


@FIX.wraps(UTILS, "get_last_checkpoint", "folder")
def _last_checkpoint(original: Callable[..., Any], /, folder: Any, *args: Any, **kwargs: Any) -> str | None:
    from safe_modules._runtime.ranks import Ranks

    return original(folder, *args, **kwargs) if args or kwargs else _newest_whole(folder, Ranks.of().alone())


def _newest_whole(folder: Any, ranks: Any) -> str | None:
    from pathlib import Path

    from safe_modules._saves.folder import TRAINER_SERIES
    from safe_modules._saves.loading import newest_whole

    found = newest_whole(Path(folder), TRAINER_SERIES, ranks, warner(FIX))
    return None if found is None else os.path.join(folder, found.name)


def _checked(trainer: Any, checkpoint: Any, only_weights: bool) -> Any:
    """The path to load in place of `checkpoint`."""
    from pathlib import Path

    from safe_modules._saves import loading, names

    def is_read(name: str) -> bool:
        kind = names.kind_of(name)
        if kind == "weights":
            return names.is_engine_file(name) == (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        return kind is not None and not only_weights

    # Ranks may disagree on whether there is a best model to load.
    ranks, warn = taking_part(FIX, ranks_of_trainer(trainer.args), not only_weights), warner(FIX)
    folder = loading.whole_version(Path(checkpoint), ranks, warn)
    loading.check(folder, is_read, ranks, warn)
    if not only_weights:
        loading.check_random_state(folder, f"rng_state_{ranks.rank}.pth" if ranks.size > 1 else "rng_state.pth", warn)
    return checkpoint if folder == Path(checkpoint) else str(folder)


@FIX.wraps(TRAINER, "Trainer.train", "self", "resume_from_checkpoint")
def _train(
    original: Callable[..., Any], trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    checkpoint = resume_from_checkpoint
    if checkpoint and not _has_its_own_ranks():
        if checkpoint is True:
            checkpoint = _newest_whole(trainer.args.output_dir, taking_part(FIX, ranks_of_trainer(trainer.args), True))
        if checkpoint is None:
            raise ValueError(f"No valid checkpoint found in output directory ({trainer.args.output_dir})")
        checkpoint = _checked(trainer, checkpoint, only_weights=False)
    return original(trainer, checkpoint, *args, **kwargs)


@FIX.wraps(TRAINER, "Trainer._load_best_model")
def _load_best_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    best = trainer.state.best_model_checkpoint
    trainer.state.best_model_checkpoint = best and _checked(trainer, best, only_weights=True)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.state.best_model_checkpoint = best


@FIX.on(trainer_is_created)
def _announce(trainer: Any) -> None:
    ranks_of_trainer(trainer.args).announce(FIX.id)
