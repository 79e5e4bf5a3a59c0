from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import listing
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes.torch import DDP, at_steps

FIX = Fix(
    id="torch.ddp-unfrozen-parameter",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="A parameter that is unfrozen or added after DDP wrapped the model is silently trained apart on each rank.",
    cause="The reducer knows only the parameters that required a gradient when it was built.",
    remedy="Warn, and name the parameter, when an optimizer steps on its gradient.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/20340",),
    relies_on=(Names(DDP, "DistributedDataParallel", "process_group parameters_to_ignore"),),
    no_diff_because="DDP cannot see the optimizer, and a search in every forward is a cost for upstream to weigh.",
    bug_report=BugReport(
        title="DDP says nothing when a parameter is unfrozen after wrapping, and the ranks drift apart",
        proposal=(
            "Keep the list of the parameters that were frozen when the reducer was built. In a forward with gradients "
            "on, warn once about those that now require one, and say that the model has to be wrapped again."
        ),
    ),
)

_explained: Slot[set[int]] = Slot("explained")
"""The ids of the parameters that this DDP reduces, and of those that have been looked into."""


@FIX.wraps(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _build_reducer(original: Callable[..., None], ddp: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, parameters, *args, **kwargs)
    if ddp.process_group.size() > 1:
        _explained.set(ddp, set(map(id, parameters)))


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if not (models := _explained.items()):
        return
    new = [each for group in optimizer.param_groups for each in group["params"]]
    for _ddp, explained in models:
        new = [each for each in new if id(each) not in explained]
    trained = {id(each) for each in new if each.grad is not None}
    for ddp, explained in models if trained else ():
        explained |= trained
        named = ((name, each) for name, each in ddp.module.named_parameters() if id(each) in trained)
        if names := [name for name, each in named if name not in ddp.parameters_to_ignore]:
            FIX.warn(
                f"DDP does not average the gradients of {listing(names, 10)}, since it knows only what was trainable "
                "when it wrapped the model. Unless each rank is meant to have its own, wrap the model again."
            )
