from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix

FIX = Fix(
    id="accelerate.dataset-epoch",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="With the seedable sampler on several ranks, as under Trainer, a dataset's set_epoch is never called.",
    cause="The loader tells the dataset its epoch only if it has found no sampler to tell.",
    remedy="Tell the dataset too, unless the script has moved its epoch itself.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
)

_epochs: Slot[dict[str, int]] = Slot("epochs")
"""A dataset's epoch when its loader was prepared, or last told it."""


def _epoch_of(dataset: Any) -> dict[str, int]:
    return {name: int(value) for name, value in vars(dataset).items() if "epoch" in name and _is_a_number(value)}


def _is_a_number(value: Any) -> bool:
    return hasattr(value, "__index__") and getattr(value, "ndim", 0) == 0


def _takes_an_epoch(dataset: Any) -> bool:
    from torch.utils.data import IterableDataset

    return hasattr(dataset, "set_epoch") and hasattr(dataset, "__dict__") and not isinstance(dataset, IterableDataset)


@FIX.wraps("accelerate.data_loader", "DataLoaderAdapter.__init__", "self", "dataset")
def _init(original: Callable[..., None], loader: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, dataset, *args, **kwargs)
    if _takes_an_epoch(dataset):
        _epochs.ensure(dataset, lambda: _epoch_of(dataset))


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.set_epoch", "self", "epoch")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.set_epoch", "self", "epoch")
def _set_epoch(original: Callable[..., None], loader: Any, /, epoch: int, *args: Any, **kwargs: Any) -> None:
    dataset = loader.dataset
    if not _takes_an_epoch(dataset) or _epochs.get(dataset) != _epoch_of(dataset):
        return original(loader, epoch, *args, **kwargs)
    told: list[int] = []
    with shadowed(dataset, "set_epoch", told.append):
        original(loader, epoch, *args, **kwargs)
    with no_way_back():
        dataset.set_epoch(told[-1] if told else epoch)
    _epochs.set(dataset, _epoch_of(dataset))
    if epoch and not told:
        FIX.repaired("told the dataset its epoch, as a loader on one process does")
