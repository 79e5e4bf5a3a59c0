from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Attachment, Slot
from safe_modules.engine.fix import Fix
from safe_modules.engine.upstream import release_numbers
from safe_modules.fixes._shared import PASSES, TRAINER, active_fixes, trainer_resumes

FIX = Fix(
    id="transformers.resumed-draws",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Trainer, resumed inside an epoch, silently draws other masks and augmentations than an unbroken run.",
    cause="It restores the random state after its first fetch, the loader reads ahead, and workers start afresh.",
    remedy="Save the random state from the epoch's start, from before the last fetch, and of each worker.",
    links=(
        "https://github.com/huggingface/transformers/issues/39215",
        "https://github.com/huggingface/transformers/issues/46628",
    ),
    relies_on=PASSES,
)

_resumes: Attachment[tuple[Any, str]] = Attachment("resume")
"""For a callback handler until its first epoch begins: the trainer, and the checkpoint."""
_offered: Attachment[tuple[Any, str, dict[str, Any]]] = Attachment("place")
"""For a loader until Trainer skips into its pass: the same, and the saved place."""
_is_followed_here: Slot[bool] = Slot("is_followed_here")
_has_random_state: Slot[bool] = Slot("has_random_state")


@FIX.on(trainer_resumes)
def _resume(trainer: Any, checkpoint: str | None) -> None:
    _has_random_state.pop(trainer)
    _resumes.pop(trainer.callback_handler)
    if checkpoint is not None and not trainer.args.ignore_data_skip:
        _resumes.set(trainer.callback_handler, (trainer, checkpoint))


@FIX.wraps("transformers.trainer_callback", "CallbackHandler.on_epoch_begin", "self", "args", "state")
def _on_epoch_begin(
    original: Callable[..., Any], handler: Any, /, args: Any, state: Any, *more: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.data import _data_order, _loaders, _places

    control, loader = original(handler, args, state, *more, **kwargs), handler.train_dataloader
    resume = _resumes.pop(handler)
    if not _loaders.is_prepared(loader):
        return control
    _is_followed_here.set(loader, "accelerate.data-order" not in active_fixes())  # That fix follows every loader.
    if resume is None:
        return control
    trainer, checkpoint = resume
    _warn_of_a_lost_step(loader, args, state)
    saved = next(iter(_data_order.read(checkpoint, args.process_index) or ()), None)
    if saved is None:
        if state.epoch and state.epoch % 1 and not args.save_only_model:
            FIX.warn(
                f"{checkpoint} does not hold its epoch's random numbers. If the collator or the dataset draws any, "
                "they differ from those of an unbroken run. Later checkpoints will hold them."
            )
    elif _data_order.is_trainers_own(loader, saved):
        if _places.is_inside_a_pass(saved):
            _offered.set(loader, (trainer, checkpoint, saved))
        else:
            _go_to(loader, saved)
    return control


def _warn_of_a_lost_step(loader: Any, args: Any, state: Any) -> None:
    """Trainer 4.55 counts a resumed epoch's batches from 0, and so never finds that it has come to the last."""
    from transformers import __version__
    from transformers.trainer_utils import has_length

    is_resumed_inside = state.epoch and state.epoch % 1 and has_length(loader)
    if (
        release_numbers(__version__)[:2] <= (4, 55)
        and is_resumed_inside
        and len(loader) % args.gradient_accumulation_steps
    ):
        FIX.warn(
            "this release of Trainer takes no step for a resumed epoch's last, short, accumulation window, so the run "
            "differs from an unbroken one. Upgrade transformers, or resume from the end of an epoch."
        )


def _go_to(loader: Any, saved: dict[str, Any]) -> None:
    """Trainer sets the epoch itself, and a seed that the user has changed stands."""
    from safe_modules.fixes.data import _places

    if saved["seed"] is None and saved["generators"] and saved["epoch"] and _places.changes_the_order(loader, saved):
        FIX.repaired("restored the shuffle of a sampler that is not seeded by the epoch")
    _places.go_to(loader, saved)


@FIX.wraps("accelerate.data_loader", "skip_first_batches", "dataloader", "num_batches")
def _skip_first_batches(
    original: Callable[..., Any], /, dataloader: Any, num_batches: int = 0, *args: Any, **kwargs: Any
) -> Any:
    if (is_followed_here := _is_followed_here.get(dataloader)) is None:
        return original(dataloader, num_batches, *args, **kwargs)
    from safe_modules.fixes.data import _places

    trainer, checkpoint, saved = _offered.pop(dataloader) or (None, "", {})
    if trainer is not None and saved["unfinished"]["batches"] == num_batches:
        with no_way_back():
            _go_to(dataloader, saved)
            trainer._load_rng_state(checkpoint)
        _has_random_state.set(trainer, True)
    copy = original(dataloader, num_batches, *args, **kwargs)
    if is_followed_here:
        _places.link(copy, dataloader, num_batches, FIX)
        _is_followed_here.set(copy, True)
    return copy


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.__iter__")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.__iter__")
def _iter(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not _is_followed_here.get(loader):
        return original(loader, *args, **kwargs)
    from safe_modules.fixes.data._passes import follow

    return follow(loader, lambda loader: original(loader, *args, **kwargs), FIX)


@FIX.wraps(TRAINER, "Trainer._load_rng_state")
def _load_rng_state(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A second load would take back what the first fetch has drawn."""
    return None if _has_random_state.pop(trainer) else original(trainer, *args, **kwargs)


@FIX.wraps(TRAINER, "Trainer._save_rng_state", "self", "output_dir")
def _save_rng_state(original: Callable[..., Any], trainer: Any, /, output_dir: str, *args: Any, **kwargs: Any) -> Any:
    if _is_followed_here.get(loader := trainer.callback_handler.train_dataloader) is not None:
        from safe_modules.fixes.data import _data_order

        _data_order.save([loader], output_dir, trainer.args.process_index)
    return original(trainer, output_dir, *args, **kwargs)
