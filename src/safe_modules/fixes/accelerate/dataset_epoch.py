from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="accelerate.dataset-epoch",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="With the seedable sampler on several ranks, as under Trainer, a dataset's set_epoch is never called.",
    cause="The loader tells the dataset its epoch only if it has found no sampler to tell.",
    remedy="Tell the dataset too, as each pass begins, unless the script is seen to do so.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    relies_on=(Names("accelerate.data_loader", "DataLoaderAdapter", "base_dataloader"),),
)


class _Known:
    """About one dataset."""

    def __init__(self, marks: Any) -> None:
        self.marks = marks
        """Of its attributes when it was last in our hands. What changes them between passes is the script."""
        self.is_the_scripts = self.is_pass_beginning = False
        self.epoch: int | None = None
        """The last that we have given it."""


_known: Slot[_Known] = Slot("dataset_epoch")


@FIX.wraps("accelerate.data_loader", "DataLoaderAdapter.__init__", "self", "dataset")
def _init(original: Callable[..., None], loader: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> None:
    import inspect

    original(loader, dataset, *args, **kwargs)
    method = inspect.getattr_static(dataset, "set_epoch", None)
    is_plain = inspect.isfunction(method) and "set_epoch" not in getattr(dataset, "__dict__", ["set_epoch"])
    if is_plain and not isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
        from safe_modules._data.dataset_epochs import marks_of

        try:
            inspect.signature(dataset.set_epoch).bind(0)
        except TypeError:
            return
        _known.ensure(dataset, lambda: _Known(marks_of(dataset)))


@FIX.wraps("accelerate.data_loader", "DataLoaderStateMixin.begin")
def _begin(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """Not at the script's own `loader.set_epoch`, which may come before its call to the dataset."""
    if (known := _known.get(getattr(loader, "dataset", None))) is not None:
        known.is_pass_beginning = True
    original(loader, *args, **kwargs)


@FIX.wraps("accelerate.data_loader", "DataLoaderStateMixin.end")
def _end(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    if (known := _known.get(getattr(loader, "dataset", None))) is not None:
        from safe_modules._data.dataset_epochs import marks_of

        known.marks = marks_of(loader.dataset)
    original(loader, *args, **kwargs)


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.set_epoch", "self", "epoch")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.set_epoch", "self", "epoch")
def _set_epoch(original: Callable[..., None], loader: Any, /, epoch: int, *args: Any, **kwargs: Any) -> None:
    known = _known.get(dataset := loader.base_dataloader.dataset)
    if known is None or known.is_the_scripts or not known.is_pass_beginning:
        return original(loader, epoch, *args, **kwargs)
    from safe_modules._data.dataset_epochs import marks_of, was_told_before

    known.is_pass_beginning, known.is_the_scripts = False, marks_of(dataset) != known.marks
    tell, told = dataset.set_epoch, list[None]()

    def note(*args: Any, **kwargs: Any) -> Any:
        told.append(None)
        return tell(*args, **kwargs)

    with shadowed(dataset, "set_epoch", note):
        original(loader, epoch, *args, **kwargs)
    if told or known.is_the_scripts:
        return None
    if known.epoch is None:
        known.epoch, known.is_the_scripts = 0, was_told_before(dataset)
    if known.epoch != epoch and not known.is_the_scripts:
        with no_way_back():
            dataset.set_epoch(epoch)
        known.epoch = epoch
        FIX.repaired("told the dataset its epoch, as a loader on one process does")
    known.marks = marks_of(dataset)
