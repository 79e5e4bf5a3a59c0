"""Patience that runs out too early, or that a resume forgets."""

from __future__ import annotations

import os
import sys
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_users
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import TRAINER

PLATEAU = Fix(
    id="accelerate.plateau-steps",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="A prepared ReduceLROnPlateau runs out of patience too early, and may cut the rate of a run that improves.",
    cause="A prepared scheduler steps once for each rank, and the repeats see no improvement on the first.",
    remedy="Step a plateau scheduler once. If the script may have multiplied its patience by the ranks, only warn.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3797",
        "https://github.com/huggingface/accelerate/issues/2926",
        "https://github.com/huggingface/accelerate/issues/2142",
    ),
    relies_on=(Names("accelerate.scheduler", "AcceleratedScheduler", "scheduler split_batches step_with_optimizer"),),
)

_RANK_COUNTS = {"num_processes", "world_size", "get_world_size"}

# Not attributes of the scheduler, whose `__dict__` is its saved state.
_default_patiences: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_plain_patiences: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""Those that were given by code which does not read the number of ranks."""


@PLATEAU.wraps("accelerate.scheduler", "AcceleratedScheduler.step")
def _step(original: Callable[..., Any], prepared: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plateau = isinstance(prepared.scheduler, sys.modules["torch"].optim.lr_scheduler.ReduceLROnPlateau)
    if not is_plateau or prepared.split_batches or not prepared.step_with_optimizer:
        return original(prepared, *args, **kwargs)
    if (ranks := sys.modules["accelerate"].PartialState().num_processes) == 1:
        return original(prepared, *args, **kwargs)
    if _may_allow_for(prepared.scheduler, ranks):
        PLATEAU.warn(
            f"a prepared ReduceLROnPlateau counts each evaluation {ranks} times, once for each rank. Its patience of "
            f"{prepared.scheduler.patience} may allow for that, so nothing is changed. If it does not, leave the "
            "scheduler out of prepare(), or pass step_scheduler_with_optimizer=False to the Accelerator."
        )
        return original(prepared, *args, **kwargs)
    PLATEAU.repaired("stepped ReduceLROnPlateau once, rather than once for each rank")
    prepared.split_batches = True  # With which it steps once.
    try:
        return original(prepared, *args, **kwargs)
    finally:
        prepared.split_batches = False


def _may_allow_for(scheduler: Any, ranks: int) -> bool:
    patience = scheduler.patience
    if patience < ranks or patience == _default_patiences.get(scheduler):
        return False
    # The exact allowance is `(patience + 1) * ranks - 1`. On two ranks that is any odd number, so it takes more proof.
    return patience % ranks == 0 or ((patience + 1) % ranks == 0 and patience != _plain_patiences.get(scheduler))


@PLATEAU.wraps("torch.optim.lr_scheduler", "ReduceLROnPlateau.__init__")
def _init(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    if "patience" not in arguments_of(original, scheduler, *args, **kwargs):
        _default_patiences[scheduler] = scheduler.patience
    if not _caller_reads_the_rank_count():
        _plain_patiences[scheduler] = scheduler.patience


def _caller_reads_the_rank_count() -> bool:
    """The script's function that builds the scheduler, or one that hands it the patience."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if is_users((code := frame.f_code).co_filename):
            if not _RANK_COUNTS.isdisjoint(code.co_names + code.co_varnames):
                return True
            if "patience" not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                break
    return False


STOPPING = Fix(
    id="transformers.early-stopping",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="At a resume, early stopping silently forgets its count, and a run that had stopped trains on.",
    cause="The count is saved, but restored only by an option that also overrides a changed patience.",
    remedy="Where the same run goes on, restore the count alone. If it had stopped the run, take no step.",
    links=("https://github.com/huggingface/transformers/issues/28544",),
)

_counts: Attachment[list[tuple[Any, int]]] = Attachment("counts")
"""For a callback handler until its first epoch begins: each callback, and its saved count."""
_checkpoints: Slot[str] = Slot("early_stopping_checkpoint")


@STOPPING.wraps(TRAINER, "Trainer._inner_training_loop", "self", "batch_size", "args", "resume_from_checkpoint")
def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _counts.pop(trainer.callback_handler)
    if checkpoint := arguments_of(original, trainer, *args, **kwargs).get("resume_from_checkpoint"):
        _checkpoints.set(trainer, str(checkpoint))
    return original(trainer, *args, **kwargs)


@STOPPING.wraps(TRAINER, "Trainer.set_initial_training_values")
def _set_initial_training_values(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Trainer looks at `should_training_stop` only after a step, so a run that has ended is given no epoch."""
    from transformers import EarlyStoppingCallback, TrainerState

    epochs, *_, max_steps = values = original(trainer, *args, **kwargs)
    checkpoint = _checkpoints.pop(trainer)
    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    if not checkpoint or not callbacks or trainer.args.restore_callback_states_from_checkpoint:
        return values
    if not os.path.isfile(path := os.path.join(checkpoint, "trainer_state.json")):
        return values
    saved = TrainerState.load_from_json(path)
    if (saved.num_train_epochs, saved.max_steps) != (epochs, max_steps):  # Another stage, which counts anew.
        return values
    counts = _saved_counts(callbacks, saved.stateful_callbacks)
    # Neither shows it alone: a save on SIGTERM sets the flag too, and a subclass may let the count pass the patience.
    was_ending = saved.stateful_callbacks.get("TrainerControl", {}).get("args", {}).get("should_training_stop", False)
    is_used_up = any(count >= max(1, callback.early_stopping_patience) for callback, count in counts)
    if not (was_ending and is_used_up):
        _counts.set(trainer.callback_handler, counts)
    elif _is_a_restart(trainer, checkpoint):
        STOPPING.repaired(
            "early stopping had ended this run, so it takes no further step. Raise the patience to go on."
        )
        return 0, *values[1:]
    return values


def _is_a_restart(trainer: Any, checkpoint: str) -> bool:
    """A script that goes on from a run's end with the same Trainer, or in another folder, means to train."""
    folder = os.path.dirname(os.path.realpath(checkpoint))
    return trainer.state.global_step == 0 and folder == os.path.realpath(trainer.args.output_dir)


def _saved_counts(callbacks: list[Any], saved: dict[str, Any]) -> list[tuple[Any, int]]:
    """Several callbacks of one class have a list, to which each save appends their states."""
    states = {name: list(each) if isinstance(each, list) else [each] for name, each in saved.items()}
    latest = [(each, (states.get(type(each).__name__) or [{}]).pop()) for each in reversed(callbacks)]
    counts = [(each, state.get("attributes", {}).get("early_stopping_patience_counter")) for each, state in latest]
    return [(each, count) for each, count in counts if count is not None]


@STOPPING.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin")
def _on_epoch_begin(original: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """No earlier, since `eval_on_start` repeats an evaluation that has been counted."""
    for callback, count in _counts.pop(handler) or ():
        if callback.early_stopping_patience_counter != count:
            callback.early_stopping_patience_counter = count
            STOPPING.repaired(f"restored early stopping's count of {count} evaluations with no improvement")
    return original(handler, *args, **kwargs)
