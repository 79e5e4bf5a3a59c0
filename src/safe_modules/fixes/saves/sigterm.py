from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, ranks_of_trainer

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
    remedy="Save after the step and its callbacks, on all ranks as soon as one has had the signal.",
    relies_on=(
        *RANKS,
        Names(MODULE, "JITCheckpointCallback", "jit_manager trainer", new_in=NEW_IN),
        Names(MODULE, "CheckpointManager", "is_checkpoint_requested execute_jit_checkpoint", new_in=NEW_IN),
        Names("transformers.trainer", "Trainer", "_maybe_log_save_evaluate _save_checkpoint", new_in=NEW_IN),
    ),
    acts_together=True,
    only_where_targets_exist=True,
)

_EVENTS = ("on_step_begin", "on_pre_optimizer_step", "on_step_end", "on_epoch_end")
_SECONDS_FOR_PEERS = 5
_noticed_at: Slot[int] = Slot("noticed_at")
_stops: Slot[Any] = Slot("stop")
"""Each holds its Trainer, until `train` returns."""


def _may_be_postponed(callback: Any) -> bool:
    """A script's own loop may never report a step's end, and a subclass may exit when it expects the save."""
    stock = sys.modules[MODULE].JITCheckpointCallback
    has_own_events = any(getattr(type(callback), name) is not getattr(stock, name) for name in _EVENTS)
    return bool(callback.jit_manager) and getattr(callback.trainer, "is_in_train", False) and not has_own_events


def _between_steps(
    is_epochs_end: bool,
    original: Callable[..., Any],
    callback: Any,
    /,
    args: Any,
    state: Any,
    control: Any,
    *rest: Any,
    **kwargs: Any,
) -> Any:
    """No rank can know alone that no other has had the signal, so this is one all-reduce in every step."""
    manager, ranks = callback.jit_manager, ranks_of_trainer(args)
    if not _may_be_postponed(callback) or not ranks.all_have(FIX.id, have_met=state.global_step > 0):
        return original(callback, args, state, control, *rest, **kwargs)
    if (stop := _stops.get(callback.trainer)) is None:
        was_signalled = manager.is_checkpoint_requested
        if not ranks.meet(lambda: [was_signalled], 1)[0]:
            return None
        if not was_signalled:
            FIX.repaired(f"another rank has had SIGTERM, so this one saves step {state.global_step} and stops with it")

        from safe_modules.fixes.saves._stopping import Stop

        stop = _stops.set(callback.trainer, Stop(callback.trainer, manager, ranks.has_peers))
    control.should_training_stop = True
    stop.save_after_the_work(more_follows=not is_epochs_end and state.epoch is not None and state.epoch % 1 == 0)
    return None


@FIX.wraps(MODULE, "JITCheckpointCallback.on_step_end", "self", "args", "state", "control", new_in=NEW_IN)
def _at_a_steps_end(*args: Any, **kwargs: Any) -> Any:
    return _between_steps(False, *args, **kwargs)


@FIX.wraps(MODULE, "JITCheckpointCallback.on_epoch_end", "self", "args", "state", "control", new_in=NEW_IN)
def _at_an_epochs_end(*args: Any, **kwargs: Any) -> Any:
    return _between_steps(True, *args, **kwargs)


@FIX.wraps(MODULE, "JITCheckpointCallback.on_pre_optimizer_step", "self", "args", "state", new_in=NEW_IN)
@FIX.wraps(MODULE, "JITCheckpointCallback.on_step_begin", "self", "args", "state", new_in=NEW_IN)
def _inside_a_step(
    original: Callable[..., Any], callback: Any, /, args: Any, state: Any, *rest: Any, **kwargs: Any
) -> Any:
    if not _may_be_postponed(callback) or ranks_of_trainer(args).is_known_to_lack(FIX.id):
        return original(callback, args, state, *rest, **kwargs)
    if not callback.jit_manager.is_checkpoint_requested:
        return None
    if _noticed_at.ensure(state, lambda: state.global_step) < state.global_step:
        # A subclass's loop has passed a step's end without reporting it.
        return original(callback, args, state, *rest, **kwargs)
    FIX.repaired("the save on SIGTERM waits for the end of this step, where a resume is exact")
    return None


@FIX.wraps("transformers.trainer", "Trainer.train", "self", new_in=NEW_IN, only_in_range=True)
def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(trainer, *args, **kwargs)
    finally:
        if (stop := _stops.pop(trainer)) is not None:
            ranks, topic = ranks_of_trainer(trainer.args), f"save of step {trainer.state.global_step}"
            stop.close(lambda: ranks.all_vote_for(FIX.id, topic, True, _SECONDS_FOR_PEERS))


@FIX.wraps(MODULE, "JITCheckpointCallback.set_trainer", "self", "trainer", new_in=NEW_IN)
def _announce(original: Callable[..., Any], callback: Any, /, trainer: Any, *args: Any, **kwargs: Any) -> Any:
    ranks_of_trainer(trainer.args).announce(FIX.id)
    return original(callback, trainer, *args, **kwargs)
