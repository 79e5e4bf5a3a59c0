from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes._shared import LOADERS, TRAINER, trainer_resumes

FIX = Fix(
    id="transformers.changed-global-batch",
    kinds=("warns", "refuses"),
    added_in="0.2.0",
    symptom="Trainer, resumed at another world size or global batch, silently repeats or skips examples.",
    cause="It takes the position in the data to be the saved step count times the new global batch.",
    remedy="Warn, with how many, and the settings that keep the position. A repair would move the schedule.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/issues/22580",),
    relies_on=LOADERS,
)

_checkpoints: Slot[str | None] = Slot("batch_checkpoint")


@FIX.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    _checkpoints.set(trainer.callback_handler, checkpoint)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_train_begin", "self", "args", "state")
def _on_train_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    if (checkpoint := _checkpoints.pop(handler)) and state.global_step and not args.ignore_data_skip:
        from safe_modules._data import global_batch

        now = global_batch.of(handler.train_dataloader, args)
        then = now and global_batch.saved(checkpoint, handler.train_dataloader, args, state)
        if now and then and then != now:
            is_known = os.path.exists(os.path.join(checkpoint, global_batch.FILE))
            doubt = "" if is_known else "unless the dataset's length has changed, "
            FIX.warn(
                f"{doubt}the global batch was {then} in {checkpoint} and is now {now}, so this resume "
                f"{'repeats' if then > now else 'skips'} about {abs(then - now) * state.global_step} examples. To keep "
                f"the position, {_settings(then, args.world_size)}."
            )
    return original(handler, args, state, *more, **kwargs)


def _settings(size: int, world_size: int) -> str:
    if size % world_size:
        return f"resume at a world size that divides {size}"
    return f"make per_device_train_batch_size times gradient_accumulation_steps {size // world_size}"


@FIX.wraps(TRAINER, "Trainer._save_rng_state", "self", "output_dir")
def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import global_batch

    if trainer.args.should_save and (size := global_batch.of(trainer.callback_handler.train_dataloader, trainer.args)):
        global_batch.save(size, output_dir)
    return original(trainer, output_dir, *args, **kwargs)
