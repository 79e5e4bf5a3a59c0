"""The first epoch after Lightning resumes."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.functions import home_of, layers
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names

_PACKAGES = ("lightning.pytorch", "pytorch_lightning")
_FABRICS = ("lightning.fabric", "lightning_fabric")
_LIBRARIES = ("torch.", "lightning.", "lightning_fabric.", "pytorch_lightning.")

FIX = Fix(
    id="lightning.resumed-epoch",
    kinds=("repairs", "warns"),
    added_in="0.3.0",
    changes_results=True,
    symptom="With loader workers, the first epoch after Lightning resumes has the order of epoch 0.",
    cause="The loader's iterator is made, and its workers get their indices, before the sampler is told the epoch.",
    remedy="Make the iterator again, if it drew its indices for another epoch than the sampler now has.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/21938",),
    relies_on=(
        *(Names(f"{each}.loops.fit_loop", "_FitLoop", "_combined_loader") for each in _PACKAGES),
        *(Names(f"{each}.utilities.combined_loader", "CombinedLoader", "_iterator flattened") for each in _PACKAGES),
        *(Names(f"{each}.utilities.distributed", "_DatasetSamplerWrapper", "_sampler") for each in _FABRICS),
        Names("torch.utils.data.dataloader", "_BaseDataLoaderIter", "_sampler_iter"),
    ),
)

_epochs: Slot[list[list[Any]]] = Slot("epochs")
"""For Lightning's iterator over all its loaders: each loader's samplers' epochs when it was made."""


def _shuffling_samplers(loader: Any) -> Iterator[Any]:
    """Those that Lightning tells the epoch."""
    for sampler in (getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)):
        if callable(getattr(sampler, "set_epoch", None)) and getattr(sampler, "shuffle", True):
            yield sampler


def _epochs_of(combined: Any, unknown: int) -> list[list[Any]]:
    return [[getattr(each, "epoch", unknown) for each in _shuffling_samplers(loader)] for loader in combined.flattened]


def _set_up_data(original: Callable[..., Any], loop: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(loop, *args, **kwargs)
    if (combined := loop._combined_loader) is not None and combined._iterator is not None:
        _epochs.ensure(combined._iterator, lambda: _epochs_of(combined, unknown=0))
    return result


def _epoch_begins(original: Callable[..., Any], loop: Any, /, data_fetcher: Any, *args: Any, **kwargs: Any) -> Any:
    """In any epoch but the first of a run, Lightning has just made a new iterator itself."""
    result = original(loop, data_fetcher, *args, **kwargs)
    combined = loop.trainer.fit_loop._combined_loader
    if combined is None or (before := _epochs.pop(combined._iterator)) is None or not loop.trainer.current_epoch:
        return result
    now, iterators = _epochs_of(combined, unknown=loop.trainer.current_epoch), combined._iterator.iterators
    stale = [
        sampler
        for loader, then, epochs, batches in zip(combined.flattened, before, now, iterators, strict=False)
        if then != epochs and _has_drawn(batches)
        for sampler in _shuffling_samplers(loader)
    ]
    if stale and not all(map(_can_start_again, combined.flattened)):
        if all(hasattr(each, "epoch") for each in stale):
            FIX.warn(
                f"the loader began before its {type(stale[0]).__name__} was told the epoch. If that sampler shuffles "
                "by the epoch, this one repeats an earlier order. Call its set_epoch in train_dataloader, with "
                "trainer.fit_loop.epoch_progress.current.processed."
            )
    elif stale:
        fetched = data_fetcher.fetched
        with no_way_back(), sys.modules["torch"].random.fork_rng(devices=[]):  # A loader draws its workers' seed.
            iter(data_fetcher)
        data_fetcher.fetched = fetched
        FIX.repaired("started the loader again, whose workers had been given the order of an earlier epoch")
    return result


def _can_start_again(loader: Any) -> bool:
    """A stateful loader, or a sampler of the script's own, may have used up the place from which it was to resume."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    samplers = [batch_sampler, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None)]
    samplers += [getattr(getattr(each, "dataset", None), "_sampler", None) for each in samplers]  # Lightning's wrapper.
    methods = [getattr(type(each), "__iter__", None) for each in samplers]
    homes = {home_of(list(layers(method))[-1]) for method in methods if method is not None}
    return not hasattr(loader, "load_state_dict") and all(home.startswith(_LIBRARIES) for home in homes)


def _has_drawn(batches: Any) -> bool:
    """With no workers, a batch sampler asks its sampler only for the first batch."""
    import inspect

    indices = getattr(batches, "_sampler_iter", None)
    is_unstarted = inspect.isgenerator(indices) and inspect.getgeneratorstate(indices) == inspect.GEN_CREATED
    return indices is not None and not is_unstarted


for _package in _PACKAGES:
    FIX.wraps(f"{_package}.loops.fit_loop", "_FitLoop.setup_data")(_set_up_data)
    FIX.wraps(f"{_package}.loops.training_epoch_loop", "_TrainingEpochLoop.on_run_start", "self", "data_fetcher")(
        _epoch_begins
    )
