"""Lets a job adopt or drop the fixes of Trainer's loss at a resume. It has to run when they are off, too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import TRAINER, active_fixes, trainer_resumes

LOSS_HISTORY = FIX = Fix(
    id="transformers.loss-history",
    kinds=(),
    added_in="0.2.0",
    symptom="After a resume with other fixes on, a worse model becomes the best, and the best is rotated away.",
    cause="The stored best eval_loss is compared with figures on another scale.",
    remedy="Record what an unpatched job would have reported, and compare by that.",
    relies_on=(Names(TRAINER, "Trainer", "_get_output_dir"),),
)


@FIX.wraps(TRAINER, "Trainer.train")
def _train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.training import _history

    _history.begin(trainer, active_fixes())
    return original(trainer, *args, **kwargs)


@FIX.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    from safe_modules.fixes.training import _history

    if checkpoint is not None:
        _history.begin(trainer, active_fixes()).resume_from(checkpoint)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_train_begin", "self", "args", "state")
def _on_train_begin(original: Callable[..., Any], handler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """By now every release has loaded both the state and the scheduler."""
    from safe_modules.fixes.training._history import restore_bests

    call = arguments_of(original, handler, *args, **kwargs)
    restore_bests(handler, call["args"], call["state"])
    return original(handler, *args, **kwargs)


@FIX.wraps(TRAINER, "Trainer.evaluation_loop", "self", "dataloader", outermost=True)
def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.training._history import history_of

    history = history_of(trainer)
    history.evaluation_begins()
    output = original(trainer, *args, **kwargs)
    name = f"{arguments_of(original, trainer, *args, **kwargs).get('metric_key_prefix', 'eval')}_loss"
    if name in output.metrics:
        history.evaluation_ended(trainer, name, output.metrics[name])
    return output


@FIX.wraps(TRAINER, "Trainer._save_checkpoint", "self", "model", "trial")
def _save_checkpoint(
    original: Callable[..., Any], trainer: Any, /, model: Any, trial: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.training._history import history_of

    history = history_of(trainer)
    with history.bests_on_stocks_scale(trainer) as ours:
        if trainer.args.should_save:  # First, since the files that Trainer writes last mean that a save is complete.
            folder = f"{trainer._get_output_dir(trial=trial)}/checkpoint-{trainer.state.global_step}"
            history.save(trainer, ours, folder)
        return original(trainer, model, trial, *args, **kwargs)
