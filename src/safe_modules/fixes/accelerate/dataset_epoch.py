from __future__ import annotations

import functools
import operator
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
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


class _Calls:
    """Of one dataset's `set_epoch`."""

    def __init__(self) -> None:
        self.is_the_scripts = self.is_in_the_loader = self.is_pass_beginning = False
        self.epoch: int | None = None
        """The last that the loader has given it."""


_calls: Slot[_Calls] = Slot("epoch_calls")


class _Watched:
    """A dataset class's `set_epoch`. Only an instance that is in a loader sees any but the class's own function.

    It lies on the class, since a copy of the dataset would share a wrapper that lay on the instance.
    """

    def __init__(self, method: Any) -> None:
        self._method = method

    def __get__(self, dataset: Any, kind: Any = None) -> Any:
        bound = self._method.__get__(dataset, kind)
        if (calls := _calls.get(dataset)) is None:
            return bound

        @functools.wraps(bound)
        def set_epoch(*args: Any, **kwargs: Any) -> Any:
            calls.is_the_scripts |= not calls.is_in_the_loader
            calls.epoch = args[0] if args else None
            return bound(*args, **kwargs)

        return set_epoch

    def __reduce__(self) -> tuple[Any, ...]:
        """cloudpickle and dill send a script's class by value. It arrives with its own function."""
        return operator.getitem, ((self._method,), 0)


@FIX.wraps("accelerate.data_loader", "DataLoaderAdapter.__init__", "self", "dataset")
def _init(original: Callable[..., None], loader: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> None:
    import inspect

    original(loader, dataset, *args, **kwargs)
    method = inspect.getattr_static(dataset, "set_epoch", None)
    is_watched = isinstance(method, _Watched)
    is_the_classes = "set_epoch" not in getattr(dataset, "__dict__", ["set_epoch"])
    is_plain = is_the_classes and (is_watched or inspect.isfunction(method))
    if is_plain and not isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
        try:
            inspect.signature(dataset.set_epoch).bind(0)
        except TypeError:
            return
        if not is_watched:
            type(dataset).set_epoch = _Watched(method)
        _calls.ensure(dataset, _Calls)


@FIX.wraps("accelerate.data_loader", "DataLoaderStateMixin.begin")
def _begin(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """Not at the script's own `loader.set_epoch`, which may come before its call to the dataset."""
    if (calls := _calls.get(getattr(loader, "dataset", None))) is not None:
        calls.is_pass_beginning = True
    original(loader, *args, **kwargs)


@FIX.wraps("accelerate.data_loader", "DataLoaderDispatcher.set_epoch", "self", "epoch")
@FIX.wraps("accelerate.data_loader", "DataLoaderShard.set_epoch", "self", "epoch")
def _set_epoch(original: Callable[..., None], loader: Any, /, epoch: int, *args: Any, **kwargs: Any) -> None:
    if (calls := _calls.get(dataset := loader.base_dataloader.dataset)) is None:
        return original(loader, epoch, *args, **kwargs)
    calls.is_in_the_loader = True
    try:
        original(loader, epoch, *args, **kwargs)
        if calls.is_pass_beginning and calls.epoch is None and _has_an_epoch(dataset):
            calls.is_the_scripts = True  # It was given one before its loader was prepared.
        if calls.is_pass_beginning and calls.epoch != epoch and not calls.is_the_scripts:
            with no_way_back():
                dataset.set_epoch(epoch)
            if epoch:
                FIX.repaired("told the dataset its epoch, as a loader on one process does")
    finally:
        calls.is_in_the_loader = calls.is_pass_beginning = False


def _has_an_epoch(dataset: Any) -> bool:
    epoch = vars(dataset).get("epoch", vars(dataset).get("_epoch"))
    return type(epoch) is int and epoch > 0
