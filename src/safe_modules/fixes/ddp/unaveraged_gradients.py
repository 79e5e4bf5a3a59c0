"""An optimizer steps on gradients that DDP has not averaged. `ddp/_unaveraged.py` finds them."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.functions import untraced
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import DDP, UNTRACED, at_steps

INNER_FORWARD = Fix(
    id="torch.ddp-inner-forward",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="A loss that is computed through model.module is never averaged, and DDP's ranks silently drift apart.",
    cause="Only DDP's own forward arms the reducer.",
    remedy="Warn when an optimizer steps on new gradients, and DDP's forward has not run since its last step.",
    links=("https://github.com/huggingface/trl/issues/5282", "https://github.com/k2-fsa/icefall/issues/226"),
    relies_on=(
        UNTRACED,
        Names(DDP, "DistributedDataParallel", "reducer? process_group _use_python_reducer?"),
        Names("torch", "autograd", "_get_sequence_nr"),
    ),
)


_forwards: Slot[Any] = Slot("forwards")
_stepping: set[int] = set()
"""A subclass's step that calls its base's ends twice, and counts once."""


@INNER_FORWARD.wraps(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _watch_forwards(original: Callable[..., None], ddp: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules.ddp._unaveraged import BypassedForward

    original(ddp, parameters, *args, **kwargs)
    if ddp.process_group.size() > 1:
        _forwards.set(ddp, BypassedForward(parameters, INNER_FORWARD))


@INNER_FORWARD.wraps(DDP, "DistributedDataParallel._pre_forward", prepare=untraced)
def _pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not ddp._use_python_reducer and (watch := _forwards.get(ddp)) and sys.modules["torch"].is_grad_enabled():
        watch.note_forward()
    return original(ddp, *args, **kwargs)


@INNER_FORWARD.wraps("torch.distributed", "Reducer.prepare_for_backward", prepare=untraced)
def _arm_reducer(original: Callable[..., None], reducer: Any, /, *args: Any, **kwargs: Any) -> None:
    """mmcv and others arm it themselves, around a method of the inner module."""
    for ddp, watch in _forwards.items():
        if getattr(ddp, "reducer", None) is reducer:
            watch.note_forward()
    original(reducer, *args, **kwargs)


@at_steps(INNER_FORWARD, "pre")
def _steps(optimizer: Any, *_: Any) -> None:
    _stepping.add(id(optimizer))


@at_steps(INNER_FORWARD, "post")
def _look_for_a_bypass(optimizer: Any, *_: Any) -> None:
    if id(optimizer) in _stepping:
        _stepping.discard(id(optimizer))
        for ddp, watch in _forwards.items():
            # Its hooks average any gradient. torch 2.7 chooses it only after it has built the other reducer.
            if getattr(ddp, "_use_python_reducer", False):
                _forwards.pop(ddp)
            watch.note_step(optimizer)
        _ask(_forwards, optimizer)


def _ask(slot: Slot[Any], optimizer: Any) -> None:
    watches = slot.items()  # It keeps the modules alive meanwhile.
    for _, watch in watches:
        watch.at_step(optimizer, [each for _, each in watches])


UNFROZEN = Fix(
    id="torch.ddp-unfrozen-parameter",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="A parameter that is unfrozen or added after DDP wrapped the model is silently trained apart on each rank.",
    cause="The reducer knows only the parameters that required a gradient when it was built.",
    remedy="Warn, and name the parameter, when an optimizer steps on its gradient.",
    links=("https://github.com/Lightning-AI/pytorch-lightning/issues/20340",),
    relies_on=(Names(DDP, "DistributedDataParallel", "process_group parameters_to_ignore"),),
)

_parameters: Slot[Any] = Slot("parameters")


@UNFROZEN.wraps(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _watch_parameters(original: Callable[..., None], ddp: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules.ddp._unaveraged import UnknownParameters

    original(ddp, parameters, *args, **kwargs)
    if ddp.process_group.size() > 1:
        _parameters.set(ddp, UnknownParameters(ddp, parameters, UNFROZEN))


@at_steps(UNFROZEN, "post")
def _look_for_unknown_parameters(optimizer: Any, *_: Any) -> None:
    _ask(_parameters, optimizer)
