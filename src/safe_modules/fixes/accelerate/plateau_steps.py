from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_users
from safe_modules.engine.fix import Fix, Names, arguments_of

FIX = Fix(
    id="accelerate.plateau-steps",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="A prepared ReduceLROnPlateau runs out of patience too early, and may cut the rate of a run that improves.",
    cause="A prepared scheduler steps once for each rank, and the repeats see no improvement on the first.",
    remedy="Step a plateau scheduler once. If the script may have multiplied its patience by the ranks, only warn.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(
        "https://github.com/huggingface/accelerate/issues/3797",
        "https://github.com/huggingface/accelerate/issues/2926",
        "https://github.com/huggingface/accelerate/issues/2142",
    ),
    relies_on=(Names("accelerate.scheduler", "AcceleratedScheduler", "scheduler split_batches step_with_optimizer"),),
)

_RANK_COUNTS = {"num_processes", "world_size", "get_world_size"}

# Not attributes of the scheduler, whose `__dict__` is its saved state.
_default_patiences: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
_plain_patiences: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""Those that were given by code which does not read the number of ranks."""


@FIX.wraps("accelerate.scheduler", "AcceleratedScheduler.step")
def _step(original: Callable[..., Any], prepared: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_plateau = isinstance(prepared.scheduler, sys.modules["torch"].optim.lr_scheduler.ReduceLROnPlateau)
    if not is_plateau or prepared.split_batches or not prepared.step_with_optimizer:
        return original(prepared, *args, **kwargs)
    if (ranks := sys.modules["accelerate"].PartialState().num_processes) == 1:
        return original(prepared, *args, **kwargs)
    if _may_allow_for(prepared.scheduler, ranks):
        FIX.warn(
            f"a prepared ReduceLROnPlateau counts each evaluation {ranks} times, once for each rank. Its patience of "
            f"{prepared.scheduler.patience} may allow for that, so nothing is changed. If it does not, leave the "
            "scheduler out of prepare(), or pass step_scheduler_with_optimizer=False to the Accelerator."
        )
        return original(prepared, *args, **kwargs)
    FIX.repaired("stepped ReduceLROnPlateau once, rather than once for each rank")
    prepared.split_batches = True  # With which it steps once.
    try:
        return original(prepared, *args, **kwargs)
    finally:
        prepared.split_batches = False


def _may_allow_for(scheduler: Any, ranks: int) -> bool:
    patience = scheduler.patience
    if patience < ranks or patience == _default_patiences.get(scheduler):
        return False
    # The exact allowance is `(patience + 1) * ranks - 1`. On two ranks that is any odd number, so it takes more proof.
    return patience % ranks == 0 or ((patience + 1) % ranks == 0 and patience != _plain_patiences.get(scheduler))


@FIX.wraps("torch.optim.lr_scheduler", "ReduceLROnPlateau.__init__")
def _init(original: Callable[..., None], scheduler: Any, /, *args: Any, **kwargs: Any) -> None:
    original(scheduler, *args, **kwargs)
    if "patience" not in arguments_of(original, scheduler, *args, **kwargs):
        _default_patiences[scheduler] = scheduler.patience
    if not _caller_reads_the_rank_count():
        _plain_patiences[scheduler] = scheduler.patience


def _caller_reads_the_rank_count() -> bool:
    """The script's function that builds the scheduler, or one that hands it the patience."""
    frame: Any = sys._getframe()
    while (frame := frame.f_back) is not None:
        if is_users((code := frame.f_code).co_filename):
            if not _RANK_COUNTS.isdisjoint(code.co_names + code.co_varnames):
                return True
            if "patience" not in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]:
                break
    return False
