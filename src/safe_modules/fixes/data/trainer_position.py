"""Trainer works out its place in the data from its step, which is wrong for a stream, or a new batch size."""

from __future__ import annotations

import math
import os
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import LOADERS, TRAINER, trainer_resumes

POSITION = Fix(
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
    log_lines=("a single sample in your epoch_iterator && Continuing training from",),
    shared_lines=("a single sample in your epoch_iterator && !stopping training at step 0!",),
    links=("https://github.com/huggingface/transformers/issues/26413",),
    relies_on=(Names("transformers.trainer", "Trainer", "_load_rng_state"),),
)

_is_stream: Slot[bool] = Slot("is_stream")
_resumed_pass: Attachment[tuple[Any, str] | None] = Attachment("resumed_pass")


@POSITION.wraps("transformers.trainer", "Trainer.set_initial_training_values")
def _set_initial_training_values(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    values = original(self, *args, **kwargs)
    epochs, steps, *others = values
    if not _is_stream.set(self, epochs == sys.maxsize and not self.args.ignore_data_skip):
        return values

    found: dict[int, tuple[int, int]] = {}

    def divide(global_step: int) -> tuple[int, int]:
        if global_step != self.state.global_step or not self.state.epoch or global_step >= steps:
            return divmod(global_step, steps)
        if global_step not in found:
            passes, steps_into_pass = found[global_step] = position(self.state, self.args.gradient_accumulation_steps)
            if passes:
                POSITION.repaired(f"resumed {steps_into_pass} steps into pass {passes + 1} over the dataset")
        return found[global_step] if found[global_step][0] else divmod(global_step, steps)

    steps_per_pass = StepsPerPass(steps)
    steps_per_pass.divide = divide
    return epochs, steps_per_pass, *others


@POSITION.on(trainer_resumes)
def _resume_a_stream(trainer: Any, checkpoint: str | None) -> None:
    resumed = (trainer, checkpoint) if checkpoint is not None and _is_stream.get(trainer) else None
    _resumed_pass.set(trainer.callback_handler, resumed)


@POSITION.wraps("transformers.trainer_callback", "CallbackHandler.on_step_begin")
def _on_step_begin(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    _resumed_pass.pop(self)
    return original(self, *args, **kwargs)


@POSITION.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_end", "self", "args", "state", "control")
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
        POSITION.repaired("resumed at the start of the next pass over the dataset, since the saved one had ended")
    if args.save_strategy == "epoch":
        return control  # The end of this pass had been evaluated and saved already.
    return original(self, args, state, control, *more, **kwargs)


def position(state: Any, accumulation: int) -> tuple[int, int]:
    """The number of finished passes, and of optimizer steps in the one after them."""
    passes = max(math.ceil(state.epoch) - 1, 0)  # A whole number is one pass that took all of `max_steps`.
    batches = round((state.epoch - passes) * state.max_steps * accumulation)
    return passes, math.ceil(batches / accumulation)


class StepsPerPass(int):
    """Trainer's stand-in for the unknown number of steps in a pass, which knows what dividing by it should give.

    On a resume, and only then, Trainer takes `global_step // steps` passes and `global_step % steps` steps to be
    done. Some releases do so in the middle of their training loop, where nothing else can be wrapped.
    """

    divide: Callable[[int], tuple[int, int]]

    def __rfloordiv__(self, global_step: int) -> int:
        return self.divide(global_step)[0]

    def __rmod__(self, global_step: int) -> int:
        return self.divide(global_step)[1]

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (int(self),)


BATCH = Fix(
    id="transformers.changed-global-batch",
    kinds=("warns", "refuses"),
    added_in="0.2.0",
    symptom="Trainer, resumed at another world size or global batch, silently repeats or skips examples.",
    cause="It takes the position in the data to be the saved step count times the new global batch.",
    remedy="Warn, with how many, and the settings that keep the position. A repair would move the schedule.",
    links=("https://github.com/huggingface/transformers/issues/22580",),
    relies_on=LOADERS,
)

_checkpoints: Slot[str | None] = Slot("batch_checkpoint")


@BATCH.on(trainer_resumes)
def _note_checkpoint(trainer: Any, checkpoint: str | None) -> None:
    _checkpoints.set(trainer.callback_handler, checkpoint)


@BATCH.wraps("transformers.trainer_callback", "CallbackHandler.on_train_begin", "self", "args", "state")
def _on_train_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    if (checkpoint := _checkpoints.pop(handler)) and state.global_step and not args.ignore_data_skip:
        from safe_modules.fixes.data import _global_batch

        now = _global_batch.of(handler.train_dataloader, args)
        then = now and _global_batch.saved(checkpoint, handler.train_dataloader, args, state)
        if now and then and then != now:
            is_known = os.path.exists(os.path.join(checkpoint, _global_batch.FILE))
            doubt = "" if is_known else "unless the dataset's length has changed, "
            BATCH.warn(
                f"{doubt}the global batch was {then} in {checkpoint} and is now {now}, so this resume "
                f"{'repeats' if then > now else 'skips'} about {abs(then - now) * state.global_step} examples. To keep "
                f"the position, {_settings(then, args.world_size)}."
            )
    return original(handler, args, state, *more, **kwargs)


def _settings(size: int, world_size: int) -> str:
    if size % world_size:
        return f"resume at a world size that divides {size}"
    return f"make per_device_train_batch_size times gradient_accumulation_steps {size // world_size}"


@BATCH.wraps(TRAINER, "Trainer._save_rng_state", "self", "output_dir")
def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data import _global_batch

    if trainer.args.should_save and (size := _global_batch.of(trainer.callback_handler.train_dataloader, trainer.args)):
        _global_batch.save(size, output_dir)
    return original(trainer, output_dir, *args, **kwargs)
