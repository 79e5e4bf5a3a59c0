from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.torch import at_steps

FIX = Fix(
    id="torch.optimizer-dummy-step",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="Saving before the first step changes the training that follows, with or without a resume.",
    cause="get_optimizer_state_dict steps a new optimizer on zero gradients, and leaves Adam's count at 1.",
    remedy="Set the state that this step creates back to its initial values.",
    affected="torch 2.13",
    links=("https://github.com/pytorch/pytorch/issues/164929",),
)

_reports: Slot[Callable[[], None]] = Slot("dummy_step")
"""For an optimizer's next step. A state dict is also made to load into, which overwrites that state."""


@FIX.wraps("torch.distributed.checkpoint.state_dict", "_init_optim_state", "optim")
def _init_optim_state(original: Callable[..., None], /, optim: Any, *args: Any, **kwargs: Any) -> None:
    if optim.state:
        return original(optim, *args, **kwargs)
    from safe_modules._resume.dummy_step import create_initial_state

    with no_way_back():
        create_initial_state(optim, lambda optimizer: original(optimizer, *args, **kwargs))


@FIX.wraps("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict", "model", "optimizers")
def _get_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules._resume.dummy_step import has_no_initial_state, would_differ_after_a_step
    from safe_modules.checkpoint._rehearsal import without_accelerate

    new = [optimizer for optimizer in optimizers if not optimizer.state]
    state_dict = original(model, optimizers, *args, **kwargs)
    for optimizer in new:
        if has_no_initial_state(optimizer):
            _reports.set(
                without_accelerate(optimizer),
                lambda: FIX.warn(
                    "asking for SGD's state before its first step gave it a momentum buffer, so its first gradient is "
                    "dampened. Take a step first, or set dampening=0."
                ),
            )
        elif would_differ_after_a_step(optimizer):
            _reports.set(
                without_accelerate(optimizer),
                lambda: FIX.repaired(
                    "undid the dummy step with which torch fills the state dict of an optimizer that has not stepped"
                ),
            )
    return state_dict


@FIX.wraps("torch.optim.optimizer", "Optimizer.load_state_dict")
def _load_state_dict(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _reports.pop(optimizer)


@at_steps(FIX, "pre")
def _before_step(optimizer: Any, *_: Any) -> None:
    if _reports.get(optimizer) is not None:
        from safe_modules._resume.dummy_step import forgive_own_undoing

        forgive_own_undoing(optimizer)


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if (report := _reports.pop(optimizer)) is not None:
        report()
