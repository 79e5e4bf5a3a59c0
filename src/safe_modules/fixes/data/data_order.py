from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import PASSES, RANKS, at_steps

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
    remedy="Save each loader's epoch, shuffle and workers' generators; restore them at a restart or a skip.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3996",
        "https://github.com/huggingface/accelerate/issues/2823",
    ),
    relies_on=(*PASSES, *RANKS, Names("accelerate.data_loader", "DataLoaderAdapter", "dl_state_dict?")),
)


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.__iter__")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.__iter__")
def _iter(original: Callable[..., Any], loader: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._passes import follow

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
    from safe_modules.fixes.data._loaders import is_prepared
    from safe_modules.fixes.data._places import link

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
    from safe_modules.fixes.data import _data_order

    call = arguments_of(original, *args, **kwargs)
    # First, since the files that stock writes last are taken to mean that a save is complete.
    _data_order.save(call["dataloaders"], call["output_dir"], call["process_index"])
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
    from safe_modules.fixes.data import _data_order

    call = arguments_of(original, *args, **kwargs)
    records = _data_order.read(call["input_dir"], call["process_index"]) if call["dataloaders"] else []
    result = original(*args, **kwargs)
    _data_order.restore(call, records, FIX)
    return result


@FIX.wraps("accelerate.data_loader", "prepare_data_loader", "dataloader")
def _prepare(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.data._passes import prepare

    call = arguments_of(original, *args, **kwargs)
    return prepare(lambda: original(*args, **kwargs), call["dataloader"], call.get("data_seed"))


@FIX.wraps("accelerate.data_loader", "DataLoaderAdapter.__init__")
def _init(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    if not all(map(kwargs.get, ("use_stateful_dataloader", "num_workers", "collate_fn"))):
        return original(loader, *args, **kwargs)
    from safe_modules.fixes.data._passes import build_stateful

    build_stateful(functools.partial(original, loader, *args), loader, kwargs)


@FIX.wraps("accelerate.utils.random", "set_seed", "seed")
def _set_seed(original: Callable[..., None], /, seed: int, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.data._places import note_seed

    original(seed, *args, **kwargs)
    note_seed(int(seed))


@at_steps(FIX, "post")
def _count_step(*_: Any) -> None:
    if note_step := getattr(sys.modules.get("safe_modules.fixes.data._places"), "note_step", None):
        note_step()
