from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import (
    trainer_resumes,
)

FIX = Fix(
    id="transformers.iterable-position",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        "Trainer resumes an IterableDataset past its first pass at the wrong sample, or stops with "
        '"There seems not to be a single sample in your epoch_iterator".'
    ),
    cause="With no length to divide by, it skips the batches of all passes within the first.",
    remedy="Read the pass, and the position in it, from the epoch that the checkpoint records.",
    affected="transformers 4.55.2 to 5.27.1",
    log_lines=("a single sample in your epoch_iterator",),
    links=("https://github.com/huggingface/transformers/issues/26413",),
    relies_on=(Names("transformers.trainer", "Trainer", "_load_rng_state"),),
)

_is_stream: Slot[bool] = Slot("is_stream")
_resumed_pass: Attachment[tuple[Any, str] | None] = Attachment("resumed_pass")


@FIX.wraps("transformers.trainer", "Trainer.set_initial_training_values")
def _set_initial_training_values(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    values = original(self, *args, **kwargs)
    epochs, steps, *others = values
    if not _is_stream.set(self, epochs == sys.maxsize and not self.args.ignore_data_skip):
        return values
    from safe_modules._data.stream_position import StepsPerPass, position

    found: dict[int, tuple[int, int]] = {}

    def divide(global_step: int) -> tuple[int, int]:
        if global_step != self.state.global_step or not self.state.epoch or global_step >= steps:
            return divmod(global_step, steps)
        if global_step not in found:
            passes, steps_into_pass = found[global_step] = position(self.state, self.args.gradient_accumulation_steps)
            if passes:
                FIX.repaired(f"resumed {steps_into_pass} steps into pass {passes + 1} over the dataset")
        return found[global_step] if found[global_step][0] else divmod(global_step, steps)

    steps_per_pass = StepsPerPass(steps)
    steps_per_pass.divide = divide
    return epochs, steps_per_pass, *others


@FIX.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    resumed = (trainer, checkpoint) if checkpoint is not None and _is_stream.get(trainer) else None
    _resumed_pass.set(trainer.callback_handler, resumed)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_step_begin")
def _on_step_begin(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    _resumed_pass.pop(self)
    return original(self, *args, **kwargs)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_end", "self", "args", "state", "control")
def _on_epoch_end(
    original: Callable[..., Any], /, self: Any, args: Any, state: Any, control: Any, *more: Any, **kwargs: Any
) -> Any:
    resumed = _resumed_pass.pop(self)
    if resumed is None or not 0 < state.global_step < state.max_steps:
        return original(self, args, state, control, *more, **kwargs)
    # The checkpoint was saved on the last batch of a pass, so the resumed pass was empty.
    trainer, checkpoint = resumed
    if control.should_training_stop:  # transformers 4 takes that for an empty dataset.
        control.should_training_stop = False
        with no_way_back():
            trainer._load_rng_state(checkpoint)
        FIX.repaired("resumed at the start of the next pass over the dataset, since the saved one had ended")
    if args.save_strategy == "epoch":
        return control  # The end of this pass had been evaluated and saved already.
    return original(self, args, state, control, *more, **kwargs)
