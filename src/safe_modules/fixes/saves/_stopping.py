"""Saves and stops a Trainer whose ranks have agreed to, once nothing that belongs to the step remains to be done.

Later callbacks, the log and an evaluation all change what a checkpoint holds, and a resume repeats none of them. They
end with `_maybe_log_save_evaluate`. It is intercepted on the object, since a subclass's own may not call Trainer's.
"""

from __future__ import annotations

import contextlib
from typing import Any

from safe_modules._runtime.state import Slot, shadowed
from safe_modules.fixes.saves._writers import ranks_save_together

_saved_at: Slot[int] = Slot("saved_at")
_stopped_at: Slot[int] = Slot("stopped_at")


def has_stopped(state: Any) -> bool:
    return bool(_stopped_at.get(state) == state.global_step)


def after_the_steps_work(trainer: Any, manager: Any, has_peers: bool, *, stops: bool) -> None:
    """Without `stops`, the request stands for the epoch's end, whose own work is still to come."""
    interception = contextlib.ExitStack()

    def finish_and_save(*args: Any, **kwargs: Any) -> None:
        interception.close()
        if trainer.control.should_evaluate:  # The job may be killed before the evaluation ends.
            _save(trainer, manager, has_peers)
        has_saved = _log_evaluate_and_save_if_due(trainer, *args, **kwargs)
        if stops and not has_saved:
            _save(trainer, manager, has_peers)
        manager.is_checkpoint_requested = not stops
        if stops:
            _stopped_at.set(trainer.state, trainer.state.global_step)
            trainer.control.should_training_stop = True

    interception.enter_context(shadowed(trainer, "_maybe_log_save_evaluate", finish_and_save))


def _log_evaluate_and_save_if_due(trainer: Any, /, *args: Any, **kwargs: Any) -> bool:
    """Returns whether it saved, which the evaluation's result and its callbacks may decide."""
    save, has_saved = trainer._save_checkpoint, False

    def save_and_note(*args: Any, **kwargs: Any) -> Any:
        nonlocal has_saved
        has_saved = True
        _saved_at.set(trainer.state, trainer.state.global_step)
        return save(*args, **kwargs)

    with shadowed(trainer, "_save_checkpoint", save_and_note):
        trainer._maybe_log_save_evaluate(*args, **kwargs)
    return has_saved


def _save(trainer: Any, manager: Any, has_peers: bool) -> None:
    if _saved_at.get(trainer.state) == trainer.state.global_step:
        # The manager would mark the folder as incomplete, although a kill leaves the earlier save whole.
        trainer._save_checkpoint(trainer.model, trial=None)
        return
    _saved_at.set(trainer.state, trainer.state.global_step)
    token = ranks_save_together.set(True)
    try:
        manager.execute_jit_checkpoint()
    except FileNotFoundError as error:  # Every rank removes that one file after the save, and all but one are too late.
        if not (str(error.filename).endswith("checkpoint-is-incomplete.txt") and has_peers):
            raise
    finally:
        ranks_save_together.reset(token)
