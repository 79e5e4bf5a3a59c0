from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire, warn
from safe_modules.fixes._ranks import announce

ID = "transformers.length-grouped-epochs"
_SHUFFLE, _RESUMED = "_safe_modules_shuffle", "_safe_modules_grouping_checkpoint"


def _sampler(loader: Any) -> Any:
    from transformers.trainer_pt_utils import LengthGroupedSampler

    from safe_modules._data.passes import is_prepared
    from safe_modules._data.randomness import sources

    if not is_prepared(loader):  # The program shards its data itself, and each rank may shuffle its own.
        return None
    return next((part for part in sources(loader) if isinstance(part, LengthGroupedSampler)), None)


def _load_optimizer(original: Callable[..., Any], trainer: Any, /, checkpoint: Any) -> Any:
    vars(trainer.callback_handler)[_RESUMED] = checkpoint
    return original(trainer, checkpoint)


def _on_epoch_begin(original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kw: Any) -> Any:
    checkpoint = vars(handler).pop(_RESUMED, None)
    if (sampler := _sampler(handler.train_dataloader)) is None:
        return original(handler, args, state, *more, **kw)
    from safe_modules._data import first_rank, length_groups

    if first_rank.has_peers() and _SHUFFLE not in vars(sampler):
        announce(ID)()
    control, saved = original(handler, args, state, *more, **kw), None
    if checkpoint and state.epoch and state.epoch % 1 and not args.ignore_data_skip:
        saved = length_groups.read(checkpoint)
        if saved is None and state.epoch > 1 and args.process_index == 0:
            warn(f"[{ID}] {checkpoint} does not hold its epoch's shuffle, so that epoch repeats and misses examples")
    # After the callbacks, so that the next pass is Trainer's own, which every rank makes.
    vars(sampler)[_SHUFFLE] = length_groups.Shuffle(saved)
    return control


def _evaluation_loop(original: Callable[..., Any], trainer: Any, /, dataloader: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import first_rank, length_groups

    sampler = _sampler(dataloader)
    if sampler is not None and sampler.generator is None and first_rank.has_peers():  # transformers 5 seeds this one.
        announce(ID)
        vars(sampler)[_SHUFFLE] = length_groups.Shuffle(None)
    return original(trainer, dataloader, *args, **kwargs)


def _iter(original: Callable[..., Any], sampler: Any, /) -> Any:
    shuffle = vars(sampler).get(_SHUFFLE)
    if shuffle is None or shuffle.is_drawn:
        return original(sampler)
    indices = shuffle.draw(sampler, original)
    if shuffle.was_replaced:
        fire(ID, "took this epoch's shuffle from rank 0, or from the checkpoint")
    return indices


def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str) -> Any:
    shuffle = getattr(_sampler(trainer.callback_handler.train_dataloader), _SHUFFLE, None)
    if shuffle and trainer.args.should_save:
        from safe_modules._data import length_groups

        length_groups.save(shuffle, output_dir)
    return original(trainer, output_dir)


FIX = Fix(
    id=ID,
    symptom="With length grouping, an epoch repeats some examples and never shows others, or does so after a resume.",
    cause="The sampler shuffles with the global generator, which drifts apart between ranks and is not rewound.",
    remedy="Use rank 0's shuffle on every rank, and keep it in the checkpoint.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=(),
    hooks=(
        Hook("transformers.trainer", "Trainer._load_optimizer_and_scheduler", _load_optimizer, ("self", "checkpoint")),
        Hook("transformers.trainer", "Trainer._save_rng_state", _save_rng_state, ("self", "output_dir")),
        Hook(
            "transformers.trainer_callback",
            "CallbackHandler.on_epoch_begin",
            _on_epoch_begin,
            ("self", "args", "state"),
        ),
        Hook("transformers.trainer", "Trainer.evaluation_loop", _evaluation_loop, ("self", "dataloader")),
        Hook("transformers.trainer_pt_utils", "LengthGroupedSampler.__iter__", _iter),
    ),
)
