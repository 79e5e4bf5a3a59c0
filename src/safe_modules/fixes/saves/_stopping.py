"""Saves a Trainer whose ranks have agreed to stop, once nothing that belongs to the step remains to be done.

Later callbacks, the log and an evaluation all change what a checkpoint holds, and a resume repeats none of them. They
end with `_maybe_log_save_evaluate`. It is intercepted on the object, since a subclass's own may not call Trainer's.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.fixes.saves._writers import ranks_save_together


class Stop:
    def __init__(self, trainer: Any, manager: Any, has_peers: bool) -> None:
        self._trainer, self._manager, self._has_peers = trainer, manager, has_peers
        self._interception = contextlib.ExitStack()
        self._has_a_checkpoint = False
        self._is_owed = True

    def save_after_the_work(self, *, more_follows: bool) -> None:
        """With `more_follows`, the save waits for the next call, at the epoch's end."""
        self._interception.close()
        if self._is_owed:
            finish = functools.partial(self._finish, more_follows)
            self._interception.enter_context(shadowed(self._trainer, "_maybe_log_save_evaluate", finish))

    def close(self, all_are_here: Callable[[], bool]) -> None:
        """A callback may have raised, or a subclass's loop have ended, before the place of the save."""
        self._interception.close()
        # Ranks that have not raised go on to the same save, unless they first gather the loss for the log.
        may_be_alone = self._has_peers and self._trainer.control.should_log
        if self._is_owed and not self._has_a_checkpoint and (not may_be_alone or all_are_here()):
            self._save()
        self._manager.is_checkpoint_requested = False

    def _finish(self, more_follows: bool, /, *args: Any, **kwargs: Any) -> None:
        self._interception.close()
        if self._trainer.control.should_evaluate:  # The job may be killed before the evaluation ends.
            self._save()
        has_saved = self._log_evaluate_and_save_if_due(*args, **kwargs)
        self._is_owed = more_follows
        if not more_follows and not has_saved:
            self._save()

    def _log_evaluate_and_save_if_due(self, /, *args: Any, **kwargs: Any) -> bool:
        """Returns whether it saved, which the evaluation's result and its callbacks may decide."""
        save, has_saved = self._trainer._save_checkpoint, False

        def save_and_note(*args: Any, **kwargs: Any) -> Any:
            nonlocal has_saved
            has_saved = self._has_a_checkpoint = True
            return save(*args, **kwargs)

        with shadowed(self._trainer, "_save_checkpoint", save_and_note):
            self._trainer._maybe_log_save_evaluate(*args, **kwargs)
        return has_saved

    def _save(self) -> None:
        if self._has_a_checkpoint:
            # The manager would mark the folder as incomplete, although a kill leaves the earlier save whole.
            self._trainer._save_checkpoint(self._trainer.model, trial=None)
            return
        self._has_a_checkpoint = True
        token = ranks_save_together.set(True)
        try:
            self._manager.execute_jit_checkpoint()
        except FileNotFoundError as error:  # Every rank removes that file after the save, and all but one are too late.
            if not (str(error.filename).endswith("checkpoint-is-incomplete.txt") and self._has_peers):
                raise
        finally:
            ranks_save_together.reset(token)
