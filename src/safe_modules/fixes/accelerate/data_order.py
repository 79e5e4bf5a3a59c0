from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import BugReport, Fix, Names, arguments_of
from safe_modules.fixes._shared import PASSES

FIX = Fix(
    id="accelerate.data-order",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="After load_state the first epoch's order comes again, and a resumed epoch repeats and misses examples.",
    cause=(
        "save_state holds neither a loader's epoch nor its shuffle, and skip_first_batches returns a copy whose "
        "epoch the loader never hears of."
    ),
    remedy="Save what each pass began with, repeat a pass that the program skips into, and share its epoch.",
    affected="accelerate 1.7.0 to 1.16.0",
    links=(
        "https://github.com/huggingface/accelerate/issues/3996",
        "https://github.com/huggingface/accelerate/issues/2823",
    ),
    relies_on=(*PASSES, Names("accelerate.data_loader", "DataLoaderAdapter", "dl_state_dict")),
    no_diff_because="It takes a new file in the checkpoint and some 300 lines, which upstream has to design first.",
    bug_report=BugReport(
        title="load_state does not restore a prepared loader's epoch or shuffle",
        proposal=(
            "Have save_state keep, for each prepared loader, its epoch and the state of its shuffle's generator from "
            "the start of the current pass, and have load_state put both back. skip_first_batches should advance the "
            "epoch of the loader that it copies."
        ),
    ),
)


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.__iter__")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.__iter__")
def _iter(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data.passes import follow

    return follow(loader, lambda loader: original(loader, *args, **kwargs), FIX)


@FIX.wraps("accelerate.data_loader", "DataLoaderAdapter.adjust_state_dict_for_prefetch")
def _adjust_for_prefetch(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    """It winds the counters back by a guess, and cannot wind back a stream. The state is taken in time instead."""
    return original(loader, *args, **kwargs) if args or kwargs else None


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher._fetch_batches")
def _fetch_batches(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A dispatcher reads a batch for each rank, and would keep the state from before the last of them."""
    if not loader.use_stateful_dataloader or loader.state.process_index:
        return original(loader, *args, **kwargs)
    state = loader.base_dataloader.state_dict() | {"_iterator_finished": False}
    result = original(loader, *args, **kwargs)
    loader.dl_state_dict = state
    return result


@FIX.wraps("accelerate.data_loader", "skip_first_batches", "dataloader", "num_batches")
def _skip_first_batches(
    original: Callable[..., Any], /, dataloader: Any, num_batches: int = 0, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules._data.passes import link
    from safe_modules._data.randomness import is_prepared

    copy = original(dataloader, num_batches, *args, **kwargs)
    if is_prepared(dataloader) and is_prepared(copy):
        link(copy, dataloader, num_batches, FIX)
    return copy


@FIX.wraps(
    "accelerate.checkpointing",
    "save_accelerator_state",
    "output_dir",
    "model_states",
    "optimizers",
    "schedulers",
    "dataloaders",
    "process_index",
)
def _save_accelerator_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import data_order

    call = arguments_of(original, *args, **kwargs)
    # First, since the files that stock writes last are taken to mean that a save is complete.
    data_order.save(call["dataloaders"], call["output_dir"], call["process_index"])
    return original(*args, **kwargs)


@FIX.wraps(
    "accelerate.checkpointing",
    "load_accelerator_state",
    "input_dir",
    "models",
    "optimizers",
    "schedulers",
    "dataloaders",
    "process_index",
)
def _load_accelerator_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._data import data_order
    from safe_modules._data.passes import restore
    from safe_modules._data.randomness import is_prepared, order_can_vary

    call = arguments_of(original, *args, **kwargs)
    loaders, folder = call["dataloaders"], call["input_dir"]
    records = data_order.read(folder, call["process_index"]) if loaders else []
    result = original(*args, **kwargs)
    if records is None and any(is_prepared(loader) and order_can_vary(loader) for loader in loaders):
        FIX.warn(
            f"{folder} does not hold the data loaders' epoch and shuffle, so they start as in a new run. Examples may "
            "repeat in this resume; later checkpoints will hold them."
        )
    for number, (loader, saved) in enumerate(zip(loaders, records or (), strict=False)):
        if saved is None or not is_prepared(loader):
            continue
        if data_order.fits(loader, saved):
            data_order.load_own_state(loader, saved, call.get("load_kwargs") or {})
            restore(loader, saved, FIX)
        elif order_can_vary(loader):
            FIX.warn(
                f"data loader {number} has another length than in {folder}, so its order is not restored. To resume "
                "exactly, keep the data, the batch size and the number of ranks."
            )
    return result


@FIX.wraps("accelerate.data_loader", "SeedableRandomSampler.__init__")
def _init_sampler(original: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._data.passes import has_given_seed

    original(sampler, *args, **kwargs)
    has_given_seed.set(sampler, kwargs.get("data_seed") is not None)
