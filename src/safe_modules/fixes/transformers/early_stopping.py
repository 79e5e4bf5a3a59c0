from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix, arguments_of
from safe_modules.fixes._shared import TRAINER

FIX = Fix(
    id="transformers.early-stopping",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="At a resume, early stopping silently forgets its count, and a run that had stopped trains on.",
    cause="The count is saved, but restored only by an option that also overrides a changed patience.",
    remedy="Where the same run goes on, restore the count alone. If it had stopped the run, take no step.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/issues/28544",),
)

_counts: Attachment[list[tuple[Any, int]]] = Attachment("counts")
"""For a callback handler until its first epoch begins: each callback, and its saved count."""
_checkpoints: Slot[str] = Slot("early_stopping_checkpoint")


@FIX.wraps(TRAINER, "Trainer._inner_training_loop", "self", "batch_size", "args", "resume_from_checkpoint")
def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    _counts.pop(trainer.callback_handler)
    if checkpoint := arguments_of(original, trainer, *args, **kwargs).get("resume_from_checkpoint"):
        _checkpoints.set(trainer, str(checkpoint))
    return original(trainer, *args, **kwargs)


@FIX.wraps(TRAINER, "Trainer.set_initial_training_values")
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
        FIX.repaired("early stopping had ended this run, so it takes no further step. Raise the patience to go on.")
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


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin")
def _on_epoch_begin(original: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """No earlier, since `eval_on_start` repeats an evaluation that has been counted."""
    for callback, count in _counts.pop(handler) or ():
        if callback.early_stopping_patience_counter != count:
            callback.early_stopping_patience_counter = count
            FIX.repaired(f"restored early stopping's count of {count} evaluations with no improvement")
    return original(handler, *args, **kwargs)
