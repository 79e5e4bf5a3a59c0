from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, ranks_of_trainer
from safe_modules.fixes.saves._writers import ranks_save_together

MODULE, NEW_IN = "transformers.trainer_jit_checkpoint", "5"

FIX = Fix(
    id="transformers.sigterm-save",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        "With enable_jit_checkpoint, a job that resumes from its save on SIGTERM silently differs from an unbroken "
        "one, or ranks save at different steps and hang."
    ),
    cause=(
        "Each rank saves at its first callback after the signal. Inside a step, that pairs the weights from before "
        "the step with a later random state."
    ),
    remedy="Save when the step ends, on all ranks as soon as one has had the signal.",
    relies_on=(
        *RANKS,
        Names(MODULE, "JITCheckpointCallback", "jit_manager", new_in=NEW_IN),
        Names(MODULE, "CheckpointManager", "is_checkpoint_requested trainer", new_in=NEW_IN),
    ),
    acts_together=True,
    only_where_targets_exist=True,
)

_saved_at: Slot[int] = Slot("saved_at")
_has_seen_a_step_end: Slot[bool] = Slot("has_seen_a_step_end")


@FIX.wraps(MODULE, "JITCheckpointCallback.on_epoch_end", "self", "args", "state", new_in=NEW_IN)
def _between_steps(
    original: Callable[..., Any], callback: Any, /, args: Any, state: Any, *rest: Any, **kwargs: Any
) -> Any:
    """No rank can know alone that no other has had the signal, so this is one all-reduce in every step."""
    manager, ranks = callback.jit_manager, ranks_of_trainer(args)
    if not manager or not ranks.all_have(FIX.id, have_met=state.global_step > 0):
        return original(callback, args, state, *rest, **kwargs)
    was_signalled = manager.is_checkpoint_requested
    if not ranks.meet(lambda: [was_signalled], 1)[0] or _saved_at.get(state) == state.global_step:
        return None
    if not was_signalled:
        FIX.repaired(f"another rank has had SIGTERM, so this one saves step {state.global_step} and stops with it")
    manager.is_checkpoint_requested = True
    _saved_at.set(state, state.global_step)
    token = ranks_save_together.set(True)
    try:
        return original(callback, args, state, *rest, **kwargs)
    except FileNotFoundError as error:  # Every rank removes that one file after the save, and all but one are too late.
        if not (str(error.filename).endswith("checkpoint-is-incomplete.txt") and ranks.has_peers):
            raise
        return None
    finally:
        ranks_save_together.reset(token)


@FIX.wraps(MODULE, "JITCheckpointCallback.on_step_end", "self", "args", "state", new_in=NEW_IN)
def _at_a_steps_end(original: Callable[..., Any], callback: Any, /, *args: Any, **kwargs: Any) -> Any:
    _has_seen_a_step_end.set(callback, True)
    return _between_steps(original, callback, *args, **kwargs)


def _will_see_the_step_end(callback: Any) -> bool:
    """A script's own loop may never report it, and a save that waited for it would be lost."""
    return bool(getattr(callback.jit_manager.trainer, "is_in_train", False) or _has_seen_a_step_end.get(callback))


@FIX.wraps(MODULE, "JITCheckpointCallback.on_pre_optimizer_step", "self", "args", new_in=NEW_IN)
@FIX.wraps(MODULE, "JITCheckpointCallback.on_step_begin", "self", "args", new_in=NEW_IN)
def _inside_a_step(original: Callable[..., Any], callback: Any, /, args: Any, *rest: Any, **kwargs: Any) -> Any:
    if (
        not callback.jit_manager
        or not _will_see_the_step_end(callback)
        or ranks_of_trainer(args).is_known_to_lack(FIX.id)
    ):
        return original(callback, args, *rest, **kwargs)
    if callback.jit_manager.is_checkpoint_requested:
        FIX.repaired("the save on SIGTERM waits for the end of this step, where a resume is exact")
    return None


@FIX.wraps(MODULE, "JITCheckpointCallback.set_trainer", "self", "trainer", new_in=NEW_IN)
def _announce(original: Callable[..., Any], callback: Any, /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    ranks_of_trainer(trainer.args).announce(FIX.id)
    return original(callback, trainer, *args, **kwargs)
