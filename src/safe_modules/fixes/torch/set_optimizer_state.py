from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes._shared import (
    RANKS,
)

_MODULE = "torch.distributed.checkpoint.state_dict"

FIX = Fix(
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
    affected="torch 2.13",
    links=(
        "https://github.com/pytorch/pytorch/issues/192202",
        "https://github.com/pytorch/pytorch/issues/192307",
        "https://github.com/pytorch/pytorch/issues/140898",
    ),
    log_lines=("Missing optimizer state for parameter", "Expected device to be set"),
    relies_on=(
        *RANKS,
        Names(
            "torch.distributed.checkpoint.state_dict", "_StateDictInfo", "handle_optim fsdp_modules fqn_param_mapping"
        ),
        Names(_MODULE, "", "_init_optim_state"),
        Names("torch.distributed.distributed_c10d", "", "_get_object_coll_device"),
    ),
    acts_together=True,
    no_diff_because="An open pull request upstream covers most of it, and keeps the strict error on purpose.",
    bug_report=BugReport(
        title=(
            "set_optimizer_state_dict cannot load what get_optimizer_state_dict saved for idle or frozen parameters"
        ),
        proposal=(
            "Pull request 192307 restores the state of frozen parameters, and gives idle ones state when it saves. "
            "Checkpoints that are already written would still need a parameter that is listed in param_groups, and "
            "has no state, to load as one that has had no gradient."
        ),
    ),
)


@FIX.wraps(_MODULE, "_split_optim_state_dict", "model", "optim", "optim_state_dict", "info")
def _split_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optim: Any, optim_state_dict: Any, info: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules._resume.named_state import idle_and_frozen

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
        FIX.repaired(f"restored an optimizer with {len(idle)} idle and {len(frozen)} frozen parameters")
    return split


@FIX.wraps(_MODULE, "_load_optim_state_dict", "model", "optimizers", "state_dict", "info")
def _load_optim_state_dict(
    original: Callable[..., None], /, model: Any, optimizers: Any, state_dict: Any, info: Any, *args: Any, **kwargs: Any
) -> None:
    if not info.handle_optim or not info.full_state_dict or info.fsdp_modules:
        return original(model, optimizers, state_dict, info, *args, **kwargs)
    import copy

    from safe_modules._resume.dummy_step import gradients_hidden
    from safe_modules._resume.named_state import shard
    from safe_modules._runtime.ranks import Ranks

    ranks = Ranks.of()
    from_rank0 = info.broadcast_from_rank0 and ranks.has_peers
    if from_rank0 and not ranks.all_have(FIX.id):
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
    FIX.repaired("sharded a full optimizer state dict whose entries differ from a new optimizer's")
