from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire, warn
from safe_modules.fixes._calls import arguments_of

ID = "accelerate.data-order"


def _iter(original: Callable[..., Any], /, self: Any) -> Any:
    from safe_modules._data.passes import follow

    return follow(self, original)


def _skip_first_batches(original: Callable[..., Any], /, dataloader: Any, num_batches: int = 0, **kwargs: Any) -> Any:
    from safe_modules._data.passes import is_prepared, link
    from safe_modules._data.randomness import order_can_vary

    copy = original(dataloader, num_batches, **kwargs)
    if is_prepared(dataloader) and is_prepared(copy):
        if copy.iteration != dataloader.iteration and order_can_vary(dataloader):
            fire(ID, f"skipped batches within epoch {dataloader.iteration}, rather than within the first")
        link(copy, dataloader, num_batches)
    return copy


def _save_accelerator_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import data_order

    call = arguments_of(original, *args, **kwargs)
    # First, since the files that stock writes last are taken to mean that a save is complete.
    data_order.save(call["dataloaders"], call["output_dir"], call["process_index"])
    return original(*args, **kwargs)


def _load_accelerator_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import data_order
    from safe_modules._data.passes import is_prepared

    call = arguments_of(original, *args, **kwargs)
    loaders, folder = call["dataloaders"], call["input_dir"]
    records = data_order.read(folder, call["process_index"]) if loaders else []
    result = original(*args, **kwargs)
    if records is None:
        warn(f"[{ID}] {folder} does not hold the data loaders' epoch and shuffle, so they start as in a new run")
    for number, (loader, saved) in enumerate(zip(loaders, records or (), strict=False)):
        if saved is None or not is_prepared(loader):
            continue
        if not data_order.fits(loader, saved):
            warn(f"[{ID}] data loader {number} has another length than in {folder}, so its order is not restored")
        elif data_order.restore(loader, saved):
            fire(ID, f"restored the data loaders' epoch and shuffle from {folder}")
    return result


FIX = Fix(
    id=ID,
    symptom="After load_state the first epoch's order comes again, and a resumed epoch repeats and misses examples.",
    cause=(
        "save_state holds neither a loader's epoch nor its shuffle, and skip_first_batches returns a copy whose "
        "epoch the loader never hears of."
    ),
    remedy="Save what each pass began with, repeat the interrupted pass from that, and share the epoch with the copy.",
    affected="accelerate 1.7.0 to 1.16.0",
    links=(
        "https://github.com/huggingface/accelerate/issues/3996",
        "https://github.com/huggingface/accelerate/issues/2823",
    ),
    hooks=(
        Hook("accelerate.data_loader", "DataLoaderShard.__iter__", _iter),
        Hook("accelerate.data_loader", "DataLoaderDispatcher.__iter__", _iter),
        Hook(
            "accelerate.data_loader",
            "skip_first_batches",
            _skip_first_batches,
            parameters=("dataloader", "num_batches"),
        ),
        Hook(
            "accelerate.checkpointing",
            "save_accelerator_state",
            _save_accelerator_state,
            parameters=("output_dir", "model_states", "optimizers", "schedulers", "dataloaders", "process_index"),
        ),
        Hook(
            "accelerate.checkpointing",
            "load_accelerator_state",
            _load_accelerator_state,
            parameters=("input_dir", "models", "optimizers", "schedulers", "dataloaders", "process_index"),
        ),
    ),
    no_diff_because="It takes a new file in the checkpoint and some 300 lines, which upstream has to design first.",
)
