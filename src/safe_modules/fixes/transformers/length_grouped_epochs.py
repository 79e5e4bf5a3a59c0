from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes._shared import (
    LOADERS,
    RANKS,
    ranks_of_trainer,
    trainer_is_created,
    trainer_resumes,
)

FIX = Fix(
    id="transformers.length-grouped-epochs",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="With length grouping, an epoch repeats some examples and never shows others, or does so after a resume.",
    cause="The sampler shuffles with the global generator, which drifts apart between ranks and is not rewound.",
    remedy="Use rank 0's shuffle on every rank, and keep it in the checkpoint.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/huggingface/transformers/pull/48025",),
    relies_on=(*RANKS, *LOADERS),
    acts_together=True,
)

_shuffles: Slot[Any] = Slot("shuffle")
_resumed_from: Slot[str | None] = Slot("grouping_checkpoint")
_trainers: Slot[weakref.ref[Any]] = Slot("trainer")


def _sampler(loader: Any) -> Any:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from safe_modules._data.loaders import is_prepared, samplers

    if not is_prepared(loader):  # The program shards its data itself, and each rank may shuffle its own.
        return None
    return next((sampler for sampler in samplers(loader) if isinstance(sampler, LengthGroupedSampler)), None)


def _sharing(loader: Any, arguments: Any, handler: Any) -> Any:
    """The ranks that cut their shares from one shuffle. A dispatcher's is drawn by rank 0 alone."""
    from safe_modules._data.loaders import shard_count

    ranks, trainer = ranks_of_trainer(arguments), _trainers.get(handler)
    # Building either of these wrappers is a collective.
    wrapper = getattr(trainer and trainer(), "model_wrapped", None)
    have_met = type(wrapper).__name__ in ("DistributedDataParallel", "DeepSpeedEngine")
    return ranks if shard_count(loader) > 1 and ranks.all_have(FIX.id, have_met=have_met) else ranks.alone()


@FIX.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    _resumed_from.set(trainer.callback_handler, checkpoint)


@FIX.on(trainer_is_created)
def _announce(trainer: Any) -> None:
    _trainers.set(trainer.callback_handler, weakref.ref(trainer))
    ranks_of_trainer(trainer.args).announce(FIX.id)


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin", "self", "args", "state")
def _on_epoch_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    checkpoint = _resumed_from.pop(handler)
    if (sampler := _sampler(handler.train_dataloader)) is None:
        return original(handler, args, state, *more, **kwargs)
    from safe_modules._data import length_groups

    control, saved = original(handler, args, state, *more, **kwargs), None
    if checkpoint and state.epoch and state.epoch % 1 and not args.ignore_data_skip:
        saved = length_groups.read(checkpoint)
        if saved is None and state.epoch > 1 and args.process_index == 0:
            FIX.warn(
                f"{checkpoint} does not hold its epoch's shuffle, so that epoch repeats and misses examples. "
                "Later epochs and checkpoints are not affected."
            )
    # After the callbacks, so that the next pass is Trainer's own, which every rank makes.
    ranks = _sharing(handler.train_dataloader, args, handler)
    _shuffles.set(sampler, length_groups.Shuffle(saved, ranks))
    return control


@FIX.wraps("transformers.trainer", "Trainer.evaluation_loop", "self", "dataloader")
def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import length_groups

    sampler = _sampler(dataloader)
    if sampler is not None and sampler.generator is None:  # transformers 5 seeds this one.
        ranks = _sharing(dataloader, trainer.args, trainer.callback_handler)
        _shuffles.set(sampler, length_groups.Shuffle(None, ranks))
    return original(trainer, dataloader, *args, **kwargs)


@FIX.wraps("transformers.trainer_pt_utils", "LengthGroupedSampler.__iter__")
def _iter(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    shuffle = _shuffles.get(sampler)
    if shuffle is None or shuffle.is_drawn:
        return original(sampler, *args, **kwargs)
    indices = shuffle.draw(sampler, lambda sampler: original(sampler, *args, **kwargs))
    if shuffle.was_replaced:
        FIX.repaired(
            "grouped this epoch by length with rank 0's or the checkpoint's shuffle, so it has every example once"
        )
    return indices


@FIX.wraps("transformers.trainer", "Trainer._save_rng_state", "self", "output_dir")
def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    shuffle = _shuffles.get(_sampler(trainer.callback_handler.train_dataloader))
    if shuffle and trainer.args.should_save:
        from safe_modules._data import length_groups

        length_groups.save(shuffle, output_dir)
    return original(trainer, output_dir, *args, **kwargs)
