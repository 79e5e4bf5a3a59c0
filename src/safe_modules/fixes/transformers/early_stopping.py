from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, arguments_of
from safe_modules.fixes._shared import TRAINER

FIX = Fix(
    id="transformers.early-stopping",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="At a resume, early stopping silently forgets its count, and a run that had stopped trains on.",
    cause="The count is saved, but restored only by an option that also overrides a changed patience.",
    remedy="Restore the count alone. If it has reached the patience, take no step.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/issues/28544",),
)

_has_stopped: Slot[bool] = Slot("has_stopped")


@FIX.wraps(TRAINER, "Trainer._inner_training_loop", "self", "batch_size", "args", "resume_from_checkpoint")
def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    checkpoint = arguments_of(original, trainer, *args, **kwargs).get("resume_from_checkpoint")
    is_ours = checkpoint and not trainer.args.restore_callback_states_from_checkpoint
    _has_stopped.set(trainer, bool(is_ours) and _restore(trainer, os.path.join(str(checkpoint), "trainer_state.json")))
    return original(trainer, *args, **kwargs)


def _restore(trainer: Any, path: str) -> bool:
    """Returns whether the run had stopped."""
    from transformers import EarlyStoppingCallback, TrainerState

    callbacks = [each for each in trainer.callback_handler.callbacks if isinstance(each, EarlyStoppingCallback)]
    if not callbacks or not os.path.isfile(path):
        return False
    saved, has_stopped = TrainerState.load_from_json(path).stateful_callbacks, False
    # Several of one class have a list, to which each save appends their states.
    states = {name: list(each) if isinstance(each, list) else [each] for name, each in saved.items()}
    for callback in reversed(callbacks):
        state = (states.get(type(callback).__name__) or [{}]).pop()
        if count := state.get("attributes", {}).get("early_stopping_patience_counter"):
            callback.early_stopping_patience_counter = count
            message = f"restored early stopping's count of {count} evaluations with no improvement"
            if count >= callback.early_stopping_patience:
                has_stopped = True
                message += ". This run had stopped, and takes no further step: raise the patience to go on."
            FIX.repaired(message)
    return has_stopped


@FIX.wraps(TRAINER, "Trainer.set_initial_training_values")
def _set_initial_training_values(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Trainer looks at `should_training_stop` only after a step, so it is given no epoch to run."""
    epochs, *others = original(trainer, *args, **kwargs)
    return 0 if _has_stopped.pop(trainer) else epochs, *others
