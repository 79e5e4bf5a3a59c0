from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "transformers.iterable-position"
_RESUMED = "_safe_modules_resumed_pass"


def _has_no_length(trainer: Any) -> bool:
    return vars(trainer).get("_safe_modules_stream", False)


def _set_initial_training_values(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    values = original(self, *args, **kwargs)
    epochs, steps, *others = values
    self._safe_modules_stream = epochs == sys.maxsize and not self.args.ignore_data_skip
    if not _has_no_length(self):
        return values
    from safe_modules._data.stream_position import StepsPerPass, position

    found: dict[int, tuple[int, int]] = {}

    def divide(global_step: int) -> tuple[int, int]:
        if global_step != self.state.global_step or not self.state.epoch or global_step >= steps:
            return divmod(global_step, steps)
        if global_step not in found:
            passes, steps_into_pass = found[global_step] = position(self.state, self.args.gradient_accumulation_steps)
            if passes:
                fire(ID, f"resumed {steps_into_pass} steps into pass {passes + 1} over the dataset")
        return found[global_step] if found[global_step][0] else divmod(global_step, steps)

    steps_per_pass = StepsPerPass(steps)
    steps_per_pass.divide = divide
    return epochs, steps_per_pass, *others


def _load_optimizer_and_scheduler(original: Callable[..., Any], /, self: Any, checkpoint: Any) -> Any:
    is_resumed = checkpoint is not None and _has_no_length(self)
    setattr(self.callback_handler, _RESUMED, (self, checkpoint) if is_resumed else None)
    return original(self, checkpoint)


def _on_step_begin(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    vars(self).pop(_RESUMED, None)
    return original(self, *args, **kwargs)


def _on_epoch_end(original: Callable[..., Any], /, self: Any, args: Any, state: Any, control: Any, **kw: Any) -> Any:
    resumed = vars(self).pop(_RESUMED, None)
    if resumed is None or not 0 < state.global_step < state.max_steps:
        return original(self, args, state, control, **kw)
    # The checkpoint was saved on the last batch of a pass, so the resumed pass was empty.
    trainer, checkpoint = resumed
    if control.should_training_stop:  # transformers 4 takes that for an empty dataset.
        control.should_training_stop = False
        trainer._load_rng_state(checkpoint)
        fire(ID, "went on to the next pass over the dataset")
    if args.save_strategy == "epoch":
        return control  # The end of this pass had been evaluated and saved already.
    return original(self, args, state, control, **kw)


FIX = Fix(
    id=ID,
    symptom=(
        "Trainer resumes an IterableDataset past its first pass at the wrong sample, or stops with "
        '"There seems not to be a single sample in your epoch_iterator".'
    ),
    cause="With no length to divide by, it skips the batches of all passes within the first.",
    remedy="Read the pass, and the position in it, from the epoch that the checkpoint records.",
    affected="transformers 4.55.2 to 5.27.1",
    links=("https://github.com/huggingface/transformers/issues/26413",),
    hooks=(
        Hook("transformers.trainer", "Trainer.set_initial_training_values", _set_initial_training_values),
        Hook(
            "transformers.trainer",
            "Trainer._load_optimizer_and_scheduler",
            _load_optimizer_and_scheduler,
            parameters=("self", "checkpoint"),
        ),
        Hook("transformers.trainer_callback", "CallbackHandler.on_step_begin", _on_step_begin),
        Hook(
            "transformers.trainer_callback",
            "CallbackHandler.on_epoch_end",
            _on_epoch_end,
            parameters=("self", "args", "state", "control"),
        ),
    ),
)
