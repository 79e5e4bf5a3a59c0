"""A sampler or a dataset whose `set_epoch` is never called."""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot, shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import at_steps

_MODULE = "torch.utils.data.distributed"

SAMPLER = Fix(
    id="torch.sampler-epoch",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Without set_epoch, DistributedSampler silently gives each rank the same share, in one order, every epoch.",
    cause="It seeds its shuffle with an epoch that only the script can advance.",
    remedy="Warn when a pass that trained comes again. Advancing the epoch would part the ranks after one rank's peek.",
    links=("https://github.com/pytorch/pytorch/issues/31771", "https://github.com/pytorch/pytorch/issues/11324"),
)

_is_told: Slot[bool] = Slot("is_told")
_last_pass: Slot[_Pass] = Slot("last_pass")
_has_a_model = [False]


class _Pass:
    def __init__(self, seeds: tuple[int, int], indices: Any) -> None:
        self.seeds, self.indices = seeds, indices
        self.has_trained = not _has_a_model[0]  # With no model, nothing could show what a pass is for.


def _is_finished(each: _Pass) -> bool:
    return not operator.length_hint(each.indices, 1)


@SAMPLER.wraps(_MODULE, "DistributedSampler.set_epoch")
def _sampler_is_told(original: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    _is_told.set(sampler, True)
    _last_pass.pop(sampler)
    original(sampler, *args, **kwargs)


@SAMPLER.wraps(_MODULE, "DistributedSampler.__iter__")
def _iter(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    indices = original(sampler, *args, **kwargs)
    if sampler.shuffle and not _is_told.get(sampler) and sys.modules["torch"].is_grad_enabled():
        seeds, last = (sampler.seed, sampler.epoch), _last_pass.get(sampler)
        # An evaluation rightly keeps its order.
        if last is not None and last.seeds == seeds and last.has_trained and _is_finished(last) and len(sampler) > 1:
            SAMPLER.warn(
                "this DistributedSampler is repeating its last pass, so each rank sees the same examples in the same "
                "order. For training, call sampler.set_epoch(epoch) before each epoch. Otherwise, pass shuffle=False."
            )
        _last_pass.set(sampler, _Pass(seeds, indices))
    return indices


@at_steps(SAMPLER, "post")
def _note_step(*_: Any) -> None:
    for _sampler, each in _last_pass.items():
        each.has_trained |= not _is_finished(each)


@SAMPLER.hears(Names("torch.nn.modules.module", "", "register_module_parameter_registration_hook"))
def _note_parameter(*_: Any) -> None:
    _has_a_model[0] = True


DATASET = Fix(
    id="accelerate.dataset-epoch",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="With the seedable sampler on several ranks, as under Trainer, a dataset's set_epoch is never called.",
    cause="The loader tells the dataset its epoch only if it has found no sampler to tell.",
    remedy="Tell the dataset too, as each pass begins, unless the script is seen to do so.",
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


@DATASET.wraps("accelerate.data_loader", "DataLoaderAdapter.__init__", "self", "dataset")
def _init(original: Callable[..., None], loader: Any, /, dataset: Any, *args: Any, **kwargs: Any) -> None:
    import inspect

    original(loader, dataset, *args, **kwargs)
    method = inspect.getattr_static(dataset, "set_epoch", None)
    is_plain = inspect.isfunction(method) and "set_epoch" not in getattr(dataset, "__dict__", ["set_epoch"])
    if is_plain and not isinstance(dataset, sys.modules["torch"].utils.data.IterableDataset):
        from safe_modules.fixes.data._dataset_epochs import marks_of

        try:
            inspect.signature(dataset.set_epoch).bind(0)
        except TypeError:
            return
        _known.ensure(dataset, lambda: _Known(marks_of(dataset)))


@DATASET.wraps("accelerate.data_loader", "DataLoaderStateMixin.begin")
def _begin(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    """Not at the script's own `loader.set_epoch`, which may come before its call to the dataset."""
    if (known := _known.get(getattr(loader, "dataset", None))) is not None:
        known.is_pass_beginning = True
    original(loader, *args, **kwargs)


@DATASET.wraps("accelerate.data_loader", "DataLoaderStateMixin.end")
def _end(original: Callable[..., None], loader: Any, /, *args: Any, **kwargs: Any) -> None:
    if (known := _known.get(getattr(loader, "dataset", None))) is not None:
        from safe_modules.fixes.data._dataset_epochs import marks_of

        known.marks = marks_of(loader.dataset)
    original(loader, *args, **kwargs)


@DATASET.wraps("accelerate.data_loader", "DataLoaderDispatcher.set_epoch", "self", "epoch")
@DATASET.wraps("accelerate.data_loader", "DataLoaderShard.set_epoch", "self", "epoch")
def _loader_is_told(original: Callable[..., None], loader: Any, /, epoch: int, *args: Any, **kwargs: Any) -> None:
    known = _known.get(dataset := loader.base_dataloader.dataset)
    if known is None or known.is_the_scripts or not known.is_pass_beginning:
        return original(loader, epoch, *args, **kwargs)
    from safe_modules.fixes.data._dataset_epochs import marks_of, was_told_before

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
        DATASET.repaired("told the dataset its epoch, as a loader on one process does")
    known.marks = marks_of(dataset)
