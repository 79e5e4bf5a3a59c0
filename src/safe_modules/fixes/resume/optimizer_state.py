"""torch's `get_optimizer_state_dict` and `set_optimizer_state_dict` on an optimizer that lacks some of its state."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, at_steps

DUMMY_STEP = Fix(
    id="torch.optimizer-dummy-step",
    kinds=("repairs", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="Saving before the first step changes the training that follows, with or without a resume.",
    cause="get_optimizer_state_dict steps a new optimizer on zero gradients, and leaves Adam's count at 1.",
    remedy="Set the state that this step creates back to its initial values.",
    links=("https://github.com/pytorch/pytorch/issues/164929",),
)

_reports: Slot[Callable[[], None]] = Slot("dummy_step")
"""For an optimizer's next step. A state dict is also made to load into, which overwrites that state."""


@DUMMY_STEP.wraps("torch.distributed.checkpoint.state_dict", "_init_optim_state", "optim")
def _init_optim_state(original: Callable[..., None], /, optim: Any, *args: Any, **kwargs: Any) -> None:
    if optim.state:
        return original(optim, *args, **kwargs)
    from safe_modules.fixes.resume._dummy_step import create_initial_state

    with no_way_back():
        create_initial_state(optim, lambda optimizer: original(optimizer, *args, **kwargs))


@DUMMY_STEP.wraps("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict", "model", "optimizers")
def _get_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optimizers: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.checkpoint._rehearsal import without_accelerate
    from safe_modules.fixes.resume._dummy_step import has_no_initial_state, would_differ_after_a_step

    new = [optimizer for optimizer in optimizers if not optimizer.state]
    state_dict = original(model, optimizers, *args, **kwargs)
    for optimizer in new:
        if has_no_initial_state(optimizer):
            _reports.set(
                without_accelerate(optimizer),
                lambda: DUMMY_STEP.warn(
                    "asking for SGD's state before its first step gave it a momentum buffer, so its first gradient is "
                    "dampened. Take a step first, or set dampening=0."
                ),
            )
        elif would_differ_after_a_step(optimizer):
            _reports.set(
                without_accelerate(optimizer),
                lambda: DUMMY_STEP.repaired(
                    "undid the dummy step with which torch fills the state dict of an optimizer that has not stepped"
                ),
            )
    return state_dict


@DUMMY_STEP.wraps("torch.optim.optimizer", "Optimizer.load_state_dict")
def _load_state_dict(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(optimizer, *args, **kwargs)
    _reports.pop(optimizer)


@at_steps(DUMMY_STEP, "pre")
def _before_step(optimizer: Any, *_: Any) -> None:
    if _reports.get(optimizer) is not None:
        from safe_modules.fixes.resume._dummy_step import forgive_own_undoing

        forgive_own_undoing(optimizer)


@at_steps(DUMMY_STEP, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if (report := _reports.pop(optimizer)) is not None:
        report()


_MODULE = "torch.distributed.checkpoint.state_dict"

SET_STATE = Fix(
    id="torch.set-optimizer-state",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        'set_optimizer_state_dict, and so a resume of FSDP2 from FULL_STATE_DICT, fails with "Missing optimizer state '
        'for parameter" or "Expected device to be set", or silently drops the state of a frozen parameter.'
    ),
    cause="It expects state for exactly the parameters that require a gradient, and a tensor among that state.",
    remedy="Restore the state that was saved, for the parameters that it was saved for.",
    links=(
        "https://github.com/pytorch/pytorch/issues/192202",
        "https://github.com/pytorch/pytorch/issues/192307",
        "https://github.com/pytorch/pytorch/issues/140898",
    ),
    log_lines=(
        "Missing optimizer state for parameter",
        "Expected device to be set",
        "_split_optim_state_dict\nKeyError: ",
    ),
    relies_on=(
        *RANKS,
        Names(
            "torch.distributed.checkpoint.state_dict", "_StateDictInfo", "handle_optim fsdp_modules fqn_param_mapping"
        ),
        Names(_MODULE, "", "_init_optim_state"),
        Names("torch.distributed.distributed_c10d", "", "_get_object_coll_device"),
    ),
    acts_together=True,
)


@SET_STATE.wraps(_MODULE, "_split_optim_state_dict", "model", "optim", "optim_state_dict", "info")
def _split_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optim: Any, optim_state_dict: Any, info: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.resume._named_state import idle_and_frozen

    state = optim_state_dict.get("state")
    if not isinstance(state, dict) or all(isinstance(key, int) for key in state):
        return original(model, optim, optim_state_dict, info, *args, **kwargs)
    idle, frozen = idle_and_frozen(optim, info.fqn_param_mapping, optim_state_dict)
    # Empty entries, rather than strict=False, so that a parameter that the checkpoint does not list still raises.
    split = original(
        model, optim, {**optim_state_dict, "state": {**state, **{name: {} for name in idle}}}, info, *args, **kwargs
    )
    for name in idle:
        split["state"].pop(name, None)
    split["state"].update({name: state[name] for name in frozen})
    if frozen or (idle and info.strict):
        SET_STATE.repaired(f"restored an optimizer with {len(idle)} idle and {len(frozen)} frozen parameters")
    return split


@SET_STATE.wraps(_MODULE, "_load_optim_state_dict", "model", "optimizers", "state_dict", "info")
def _load_optim_state_dict(
    original: Callable[..., None], /, model: Any, optimizers: Any, state_dict: Any, info: Any, *args: Any, **kwargs: Any
) -> None:
    if not info.handle_optim or not info.full_state_dict or info.fsdp_modules:
        return original(model, optimizers, state_dict, info, *args, **kwargs)
    import copy

    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.resume._dummy_step import gradients_hidden
    from safe_modules.fixes.resume._named_state import shard

    ranks = Ranks.of()
    from_rank0 = info.broadcast_from_rank0 and ranks.has_peers
    if from_rank0 and not ranks.all_have(SET_STATE.id):
        return original(model, optimizers, state_dict, info, *args, **kwargs)
    for optimizer in optimizers:
        with gradients_hidden(optimizer):  # With gradients, torch creates no state and so has none to fill.
            sys.modules[_MODULE]._init_optim_state(optimizer)
    sharded = shard(optimizers, info.fqn_param_mapping, state_dict, from_rank0=from_rank0)
    if sharded is None:
        return original(model, optimizers, state_dict, info, *args, **kwargs)
    info = copy.copy(info)
    info.full_state_dict = info.broadcast_from_rank0 = False
    original(model, optimizers, sharded, info, *args, **kwargs)
    SET_STATE.repaired("sharded a full optimizer state dict whose entries differ from a new optimizer's")
