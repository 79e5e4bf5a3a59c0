from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of

FIX = Fix(
    id="torch.dcp-fresh-optimizer",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom=(
        "dcp.load into a new optimizer's state dict silently restores no moments and no initial_lr, or fails with "
        '"Missing key in checkpoint state_dict" for a parameter that has had no gradient.'
    ),
    cause="DCP reads exactly the entries that it is handed, and a new optimizer has other entries than the saved one.",
    remedy="Give the state dict the entries that the checkpoint lists, sharded like their parameters.",
    links=(
        "https://github.com/pytorch/pytorch/issues/140900",
        "https://github.com/pytorch/pytorch/issues/140898",
        "https://github.com/pytorch/pytorch/issues/192307",
    ),
    log_lines=(
        "Missing key in checkpoint state_dict: ...state.",
        "Missing key in checkpoint state_dict:\noptim....state.",
    ),
    relies_on=(
        Names("torch.optim.optimizer", "Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks"),
        Names("torch.distributed.checkpoint.state_dict", "_StateDictInfo", "fsdp_modules fqn_param_mapping"),
        Names("torch.distributed.checkpoint.default_planner", "DefaultLoadPlanner", "flatten_state_dict mappings"),
        Names("torch.distributed.fsdp._common_utils", "", "_is_fsdp_flattened"),
    ),
)


@FIX.wraps("torch.optim.optimizer", "Optimizer.state_dict", "self")
def _state_dict(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.resume._templates import note_numbered_handout

    state_dict = original(self, *args, **kwargs)
    note_numbered_handout(self, state_dict)
    return state_dict


@FIX.wraps("torch.distributed.checkpoint.state_dict_loader", "_load_state_dict")
def _load(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.resume._templates import load_has_ended

    original(*args, **kwargs)
    load_has_ended()


@FIX.wraps("torch.optim.lr_scheduler", "LRScheduler.__init__", "self", "optimizer", "last_epoch")
def _new_scheduler(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    call, templates = arguments_of(original, *args, **kwargs), sys.modules.get("safe_modules.fixes.resume._templates")
    if templates and call.get("last_epoch", -1) == -1 and hasattr(call.get("optimizer"), "param_groups"):
        templates.schedule_begins(call["optimizer"])
    original(*args, **kwargs)


@FIX.wraps("torch.distributed.checkpoint.state_dict", "_get_optim_state_dict", "model", "optimizers", "info")
def _get_optim_state_dict(
    original: Callable[..., Any], /, model: Any, optimizers: Any, info: Any, *args: Any, **kwargs: Any
) -> Any:
    from safe_modules.fixes.resume._templates import note_handout

    state_dict = original(model, optimizers, info, *args, **kwargs)
    if optimizers:
        is_whole = info.fsdp_modules or info.full_state_dict
        note_handout(optimizers[0], state_dict, {} if is_whole else info.fqn_param_mapping)
    return state_dict


@FIX.wraps(
    "torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel.optim_state_dict", "model", "optim"
)
def _optim_state_dict(original: Callable[..., Any], /, model: Any, optim: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.fixes.resume._templates import note_handout

    state_dict = original(model, optim, *args, **kwargs)
    note_handout(optim, state_dict, {})
    return state_dict


@FIX.wraps(
    "torch.distributed.checkpoint.default_planner",
    "DefaultLoadPlanner.set_up_planner",
    "self",
    "state_dict",
    "metadata",
)
def _set_up_planner(
    original: Callable[..., None], /, self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
) -> None:
    # DCP passes an error raised in here on to every rank.
    if not self.flatten_state_dict or not isinstance(getattr(metadata, "planner_data", None), dict):
        return original(self, state_dict, metadata, *args, **kwargs)
    from safe_modules.fixes.resume._templates import Completion

    completion = Completion(state_dict, metadata, is_partial=getattr(self, "allow_partial_load", False))
    original(self, state_dict, metadata, *args, **kwargs)
    self.mappings.update({key: path for key, path in completion.paths.items() if key in self.mappings})
    for label in completion.changed:
        FIX.repaired(
            f"had dcp.load restore the saved optimizer state that the new state dict ({label}) had no entries for"
        )
    for label in completion.unknown:
        FIX.warn(
            f"the saved optimizer state is not loaded into {label}, which is a copy or was built by hand. "
            "Give dcp.load the very dict that state_dict() or get_optimizer_state_dict() returned."
        )
