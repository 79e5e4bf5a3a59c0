from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes.torch import DDP, UNTRACED, at_steps, untraced

FIX = Fix(
    id="torch.ddp-inner-forward",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="A loss that is computed through model.module is never averaged, and DDP's ranks silently drift apart.",
    cause="Only DDP's own forward arms the reducer.",
    remedy="Warn when an optimizer steps on new gradients, and DDP's forward has not run since its last step.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/huggingface/trl/issues/5282", "https://github.com/k2-fsa/icefall/issues/226"),
    relies_on=(
        UNTRACED,
        Names(DDP, "DistributedDataParallel", "reducer process_group _use_python_reducer"),
        Names("torch", "autograd", "_get_sequence_nr"),
    ),
    no_diff_because="It belongs in the C++ reducer, which sees each gradient arrive.",
    bug_report=BugReport(
        title="DDP says nothing when gradients come from a forward on the inner module",
        proposal=(
            "The reducer's hook returns early when it does not expect gradients. It could tell no_sync() from a "
            "backward that no forward of the wrapper preceded, and warn once about the latter."
        ),
    ),
)


class _Watch:
    def __init__(self, parameters: Any) -> None:
        self.parameters = set(map(id, parameters))
        self.has_run = False
        self.steps: dict[int, int] = {}
        """For each optimizer that has stepped since the last forward: autograd's count of nodes at that step."""
        self.looks_left = 8
        """A look at the gradients waits for the device. An idle model whose gradients stay zero gets only so many."""

    def note_forward(self) -> None:
        self.has_run = True
        self.steps.clear()

    def was_bypassed(self, optimizer: Any, nodes: int) -> bool:
        """A second step on the same gradients has built no graph in between."""
        previous, self.steps[id(optimizer)] = self.steps.get(id(optimizer)), nodes
        return not self.has_run if previous is None else previous != nodes


_watches: Slot[_Watch] = Slot("forwards")
_stepping: set[int] = set()
"""A subclass's step that calls its base's ends twice, and counts once."""


@FIX.wraps(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _build_reducer(original: Callable[..., None], ddp: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, parameters, *args, **kwargs)
    if ddp.process_group.size() > 1 and not ddp._use_python_reducer:
        _watches.set(ddp, _Watch(parameters))


@FIX.wraps(DDP, "DistributedDataParallel._pre_forward", prepare=untraced)
def _pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not ddp._use_python_reducer and (watch := _watches.get(ddp)) and sys.modules["torch"].is_grad_enabled():
        watch.note_forward()
    return original(ddp, *args, **kwargs)


@FIX.wraps("torch.distributed", "Reducer.prepare_for_backward", prepare=untraced)
def _arm_reducer(original: Callable[..., None], reducer: Any, /, *args: Any, **kwargs: Any) -> None:
    """mmcv and others arm it themselves, around a method of the inner module."""
    for ddp, watch in _watches.items():
        if getattr(ddp, "reducer", None) is reducer:
            watch.note_forward()
    original(reducer, *args, **kwargs)


@at_steps(FIX, "pre")
def _steps(optimizer: Any, *_: Any) -> None:
    _stepping.add(id(optimizer))


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if id(optimizer) not in _stepping:
        return
    _stepping.discard(id(optimizer))
    watches, nodes = [watch for _, watch in _watches.items()], sys.modules["torch"].autograd._get_sequence_nr()
    bypassed = [watch for watch in watches if watch.was_bypassed(optimizer, nodes)]
    for watch in (each for each in bypassed if each.looks_left):
        alone = watch.parameters.difference(*(other.parameters for other in watches if other not in bypassed))
        parameters = (each for group in optimizer.param_groups for each in group["params"] if id(each) in alone)
        gradients = [each.grad for each in parameters if each.grad is not None]
        watch.looks_left -= bool(gradients)
        if any(each.is_sparse or each.any() for each in gradients):  # Checkpoint code steps on zeros.
            watch.looks_left = 0
            FIX.warn(
                "the optimizer has stepped on gradients that did not come through DDP's forward, so they were not "
                "averaged. Unless you average them yourself, the ranks drift apart: call the DDP model, and not its "
                ".module."
            )
