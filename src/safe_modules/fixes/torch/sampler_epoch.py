from __future__ import annotations

import operator
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes.torch import at_steps

_MODULE = "torch.utils.data.distributed"

FIX = Fix(
    id="torch.sampler-epoch",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Without set_epoch, DistributedSampler silently gives each rank the same share, in one order, every epoch.",
    cause="It seeds its shuffle with an epoch that only the script can advance.",
    remedy="Warn when a pass that trained comes again. Advancing the epoch would part the ranks after one rank's peek.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/31771", "https://github.com/pytorch/pytorch/issues/11324"),
    no_diff_because="Upstream answered it in the docs, and a sampler can only guess whether it serves training.",
    bug_report=BugReport(
        title="DistributedSampler says nothing when it repeats a shuffle because set_epoch was never called",
        proposal=(
            "The docs warn of this, but a run gives no sign. Warn once when a shuffling sampler starts again after a "
            "whole pass, with the same seed and epoch, and set_epoch has never been called. Since shuffle=True is the "
            "default, evaluation loaders do that too, and rightly. Requiring an optimizer's step during the pass "
            "spares them. Advancing the epoch instead would put the "
            "ranks out of step once one of them has peeked at a batch."
        ),
    ),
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


@FIX.wraps(_MODULE, "DistributedSampler.set_epoch")
def _set_epoch(original: Callable[..., None], sampler: Any, /, *args: Any, **kwargs: Any) -> None:
    _is_told.set(sampler, True)
    _last_pass.pop(sampler)
    original(sampler, *args, **kwargs)


@FIX.wraps(_MODULE, "DistributedSampler.__iter__")
def _iter(original: Callable[..., Any], sampler: Any, /, *args: Any, **kwargs: Any) -> Any:
    indices = original(sampler, *args, **kwargs)
    if sampler.shuffle and not _is_told.get(sampler) and sys.modules["torch"].is_grad_enabled():
        seeds, last = (sampler.seed, sampler.epoch), _last_pass.get(sampler)
        # An evaluation rightly keeps its order.
        if last is not None and last.seeds == seeds and last.has_trained and _is_finished(last) and len(sampler) > 1:
            FIX.warn(
                "this DistributedSampler is repeating its last pass, so each rank sees the same examples in the same "
                "order. For training, call sampler.set_epoch(epoch) before each epoch. Otherwise, pass shuffle=False."
            )
        _last_pass.set(sampler, _Pass(seeds, indices))
    return indices


@at_steps(FIX, "post")
def _note_step(*_: Any) -> None:
    for _sampler, each in _last_pass.items():
        each.has_trained |= not _is_finished(each)


@FIX.hears(Names("torch.nn.modules.module", "", "register_module_parameter_registration_hook"))
def _note_parameter(*_: Any) -> None:
    _has_a_model[0] = True
