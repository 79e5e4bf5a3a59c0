from __future__ import annotations

import contextlib
import contextvars
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, active_fixes, ranks_of_trainer, trainer_is_created
from safe_modules.fixes.saves._writers import (
    is_a_path,
    leave_to_stock,
    ranks_save_together,
    taking_part,
    warner,
    watch_writers,
    watched,
    writes_in_background,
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
    links=(
        "https://github.com/huggingface/transformers/issues/35525",
        "https://github.com/huggingface/transformers/issues/35782",
        "https://github.com/huggingface/transformers/issues/40790",
    ),
    log_lines=("No such file or directory: '...checkpoint-...trainer_state.json",),
    shared_lines=("No such file or directory: '...trainer_state.json", "Can't find a valid checkpoint at"),
    relies_on=(
        *RANKS,
        Names("transformers.trainer", "Trainer", "_get_output_dir _push_from_checkpoint _load_from_checkpoint"),
        Names(TRAINER, "Trainer", "_rotate_checkpoints", gone_in="5.2"),
        Names(TRAINER, "", "is_torch_xla_available is_sagemaker_mp_enabled"),
    ),
    acts_together=True,
)


_after_commit: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("after_commit", default=None)
_on_signal = contextvars.ContextVar("on_signal", default=False)
_saved_in: Slot[Any] = Slot("saved_in")
# Trainer writes these with a plain `open`, so no writer tells of them.
_TEXT_FILES = "trainer_state config adapter_config model.safetensors.index pytorch_model.bin.index"


def _has_its_own_ranks() -> bool:
    trainer = sys.modules[TRAINER]
    return trainer.is_torch_xla_available() or trainer.is_sagemaker_mp_enabled()


@FIX.wraps(TRAINER, "Trainer._save_checkpoint", "self", "model", "trial")
def _save_checkpoint(
    original: Callable[..., Any], trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules.fixes.saves._saving import Save, save_together

    write = functools.partial(original, trainer, model, trial, *args, **kwargs)
    ranks = ranks_of_trainer(trainer.args)
    is_each_on_its_own = _on_signal.get() and ranks.size > 1 and not ranks_save_together.get()
    if _has_its_own_ranks() or writes_in_background(trainer.model_wrapped) or is_each_on_its_own:
        leave_to_stock(FIX, "a save on XLA or SageMaker, through a background writer, or by each rank on a signal,")
        return write()
    if not ranks.all_have(FIX.id, have_met=trainer.state.global_step > 0):
        return write()
    folder = Path(trainer._get_output_dir(trial=trial), f"checkpoint-{trainer.state.global_step}")
    last = {"trainer_state.json": 1} | ({} if trainer.args.save_only_model else {"rng_state*.pth": ranks.size})
    signs = "trainer_state.json", f"rng_state_{ranks.rank}.pth"

    def write_and_note(writes: Any) -> Any:
        for name in _TEXT_FILES.split() if trainer.args.should_save else ():
            writes.note(folder / f"{name}.json")
        return watched(write)(writes)

    is_sharded = trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled
    save = Save(folder, "trainer", FIX.id, active_fixes(), signs, last, is_sharded)
    if trainer.args.should_save:
        _saved_in.set(trainer.callback_handler, folder)
    with _pushing_and_rotating_last(trainer):
        return save_together(save, write_and_note, ranks)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_save")
def _on_save(original: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A callback, or a subclass before it, may have rewritten the checkpoint's files by any means."""
    from safe_modules.fixes.saves import _manifest, _saving

    control = original(handler, *args, **kwargs)
    if (folder := _saved_in.pop(handler)) is not None:
        _saving.record_edits(folder / _manifest.NAME)
    return control


@contextlib.contextmanager
def _pushing_and_rotating_last(trainer: Any) -> Iterator[None]:
    """The methods are intercepted on the object, since a subclass's own may move the checkpoint away."""
    postponed: list[Callable[[], object]] = []
    with contextlib.ExitStack() as stack:
        stack.callback(_after_commit.reset, _after_commit.set(postponed))
        for name in ("_push_from_checkpoint", "_rotate_checkpoints"):
            if hasattr(trainer, name):
                stack.enter_context(shadowed(trainer, name, functools.partial(_postpone, getattr(trainer, name))))
        yield
    for call in postponed:
        call()


@FIX.wraps(UTILS, "rotate_checkpoints", new_in="5.2")
def _postpone(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if (postponed := _after_commit.get()) is None:
        return original(*args, **kwargs)
    postponed.append(functools.partial(original, *args, **kwargs))


@FIX.wraps("transformers.trainer_jit_checkpoint", "CheckpointManager.execute_jit_checkpoint", new_in="5")
def _save_on_signal(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    context = contextvars.copy_context()
    context.run(_on_signal.set, True)
    context.run(original, *args, **kwargs)


@FIX.wraps(UTILS, "sort_checkpoints", new_in="5.2")
@FIX.wraps(TRAINER, "Trainer._sorted_checkpoints", gone_in="5.2")
def _torn_first(original: Callable[..., list[str]], /, *args: Any, **kwargs: Any) -> list[str]:
    """Rotation deletes from the front, and must never keep a torn folder in place of a whole one."""
    from safe_modules.fixes.saves._folder import is_torn

    return sorted(original(*args, **kwargs), key=lambda path: not is_torn(path))


@FIX.wraps(UTILS, "get_last_checkpoint", "folder")
def _last_checkpoint(original: Callable[..., Any], /, folder: Any, *args: Any, **kwargs: Any) -> Any:
    """Hand-written loops borrow it, so a folder need not look like Trainer's."""
    from pathlib import Path

    from safe_modules.fixes.saves._folder import TRAINER_SERIES, is_resumable, numbered

    newest = original(folder, *args, **kwargs)
    if newest is None or is_resumable(Path(newest)):
        return newest
    for _, name in reversed(numbered(Path(folder), TRAINER_SERIES)):
        if is_resumable(Path(folder, name)):
            return os.path.join(folder, name)
        warner(FIX)(f"passed over {Path(folder, name)}, whose files are from a save that did not finish")
    return None


def _load(trainer: Any, only_weights: bool) -> Any:
    from safe_modules.fixes.saves import _loading, _names

    def is_read(name: str) -> bool:
        kind = _names.kind_of(name)
        if kind == "weights":
            return _names.is_engine_file(name) == (trainer.is_fsdp_enabled or trainer.is_deepspeed_enabled)
        return kind is not None and not only_weights

    # Ranks may disagree on whether there is a best model to load.
    ranks = taking_part(FIX, ranks_of_trainer(trainer.args), not only_weights)
    loader = trainer._load_best_model if only_weights else trainer._load_from_checkpoint
    return _loading.Load(ranks, warner(FIX), is_read, getattr(loader, "__module__", None) != TRAINER)


def _checked(load: Any, checkpoint: Any) -> Any:
    """The path to load in place of `checkpoint`."""
    from pathlib import Path

    folder = load.named(Path(checkpoint))
    return checkpoint if folder == Path(checkpoint) else str(folder)


@FIX.wraps(TRAINER, "Trainer.train", "self", "resume_from_checkpoint")
def _train(
    original: Callable[..., Any], trainer: Any, /, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any
) -> Any:
    from pathlib import Path

    from safe_modules.fixes.saves._folder import TRAINER_SERIES, suits_trainer
    from safe_modules.fixes.saves._loading import check_random_state

    checkpoint = resume_from_checkpoint
    if not checkpoint or not (checkpoint is True or is_a_path(checkpoint)) or _has_its_own_ranks():
        return original(trainer, checkpoint, *args, **kwargs)
    load, parent = _load(trainer, only_weights=False), trainer.args.output_dir
    if checkpoint is not True:
        checkpoint = _checked(load, checkpoint)
    elif (newest := load.newest(Path(parent), TRAINER_SERIES, suits_trainer)) is not None:
        checkpoint = os.path.join(parent, newest.relative_to(parent))
    else:
        raise ValueError(f"No valid checkpoint found in output directory ({parent})")
    own_state = f"rng_state_{load.ranks.rank}.pth" if load.ranks.size > 1 else "rng_state.pth"
    check_random_state(Path(checkpoint), own_state, load.warn)
    return original(trainer, checkpoint, *args, **kwargs)


@FIX.wraps(TRAINER, "Trainer._load_best_model")
def _load_best_model(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    best = trainer.state.best_model_checkpoint
    trainer.state.best_model_checkpoint = best and _checked(_load(trainer, only_weights=True), best)
    try:
        return original(trainer, *args, **kwargs)
    finally:
        trainer.state.best_model_checkpoint = best


@FIX.on(trainer_is_created)
def _announce(trainer: Any) -> None:
    ranks_of_trainer(trainer.args).announce(FIX.id)


watch_writers(FIX)
