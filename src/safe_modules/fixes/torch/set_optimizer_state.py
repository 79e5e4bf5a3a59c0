from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._ranks import announce

ID = "torch.set-optimizer-state"
_MODULE = "torch.distributed.checkpoint.state_dict"


def _split_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optim: Any, optim_state_dict: Any, info: Any
) -> Any:
    from safe_modules._resume.named_state import idle_and_frozen

    state = optim_state_dict["state"]
    if all(isinstance(key, int) for key in state):
        return original(model, optim, optim_state_dict, info)
    idle, frozen = idle_and_frozen(optim, info.fqn_param_mapping, optim_state_dict)
    # Empty entries, rather than strict=False, so that a parameter that the checkpoint does not list still raises.
    split = original(model, optim, {**optim_state_dict, "state": {**state, **{name: {} for name in idle}}}, info)
    for name in idle:
        split["state"].pop(name, None)
    split["state"].update({name: state[name] for name in frozen})
    if frozen or (idle and info.strict):
        fire(ID, f"restored an optimizer with {len(idle)} idle and {len(frozen)} frozen parameters")
    return split


def _load_optim_state_dict(
    original: Callable[..., None], /, model: Any, optimizers: Any, state_dict: Any, info: Any
) -> None:
    if not info.handle_optim or not info.full_state_dict or info.fsdp_modules:
        return original(model, optimizers, state_dict, info)
    import copy

    import torch.distributed as dist

    from safe_modules._resume.dummy_step import gradients_hidden
    from safe_modules._resume.named_state import shard

    from_rank0 = info.broadcast_from_rank0 and dist.is_initialized()
    if from_rank0:
        agreement = announce(ID)
        if dist.get_rank() == 0:  # The others wait for its broadcast, for as long as it takes to read the file.
            agreement()
    for optimizer in optimizers:
        with gradients_hidden(optimizer):  # With gradients, torch creates no state and so has none to fill.
            sys.modules[_MODULE]._init_optim_state(optimizer)
    sharded = shard(optimizers, info.fqn_param_mapping, state_dict, from_rank0=from_rank0)
    if sharded is None:
        return original(model, optimizers, state_dict, info)
    info = copy.copy(info)
    info.full_state_dict = info.broadcast_from_rank0 = False
    original(model, optimizers, sharded, info)
    fire(ID, "sharded a full optimizer state dict whose entries differ from a new optimizer's")


FIX = Fix(
    id=ID,
    symptom=(
        'set_optimizer_state_dict, and so a resume of FSDP2 from FULL_STATE_DICT, fails with "Missing optimizer state '
        'for parameter" or "Expected device to be set", or silently drops the state of a frozen parameter.'
    ),
    cause="It expects state for exactly the parameters that require a gradient, and a tensor among that state.",
    remedy="Restore the state that was saved, for the parameters that it was saved for.",
    affected="torch 2.13",
    links=("https://github.com/pytorch/pytorch/issues/192307", "https://github.com/pytorch/pytorch/issues/140898"),
    log_lines=("Missing optimizer state for parameter", "Expected device to be set"),
    hooks=(
        Hook(
            _MODULE,
            "_split_optim_state_dict",
            _split_optim_state_dict,
            parameters=("model", "optim", "optim_state_dict", "info"),
        ),
        Hook(
            _MODULE,
            "_load_optim_state_dict",
            _load_optim_state_dict,
            parameters=("model", "optimizers", "state_dict", "info"),
        ),
    ),
)
