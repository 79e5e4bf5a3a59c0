from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire, warn

ID = "torch.dcp-fresh-optimizer"


def _state_dict(original: Callable[..., Any], /, self: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._resume.templates import note_numbered_handout

    state_dict = original(self, *args, **kwargs)
    note_numbered_handout(self, state_dict)
    return state_dict


def _get_optim_state_dict(original: Callable[..., Any], /, model: Any, optimizers: Any, info: Any) -> Any:
    from safe_modules._resume.templates import note_handout

    state_dict = original(model, optimizers, info)
    if optimizers:
        is_whole = info.fsdp_modules or info.full_state_dict
        note_handout(optimizers[0], state_dict, {} if is_whole else info.fqn_param_mapping)
    return state_dict


def _optim_state_dict(original: Callable[..., Any], /, model: Any, optim: Any, *args: Any, **kwargs: Any) -> Any:
    from safe_modules._resume.templates import note_handout

    state_dict = original(model, optim, *args, **kwargs)
    note_handout(optim, state_dict, {})
    return state_dict


def _set_up_planner(
    original: Callable[..., None], /, self: Any, state_dict: Any, metadata: Any = None, *args: Any, **kwargs: Any
) -> None:
    # DCP passes an error raised in here on to every rank.
    if not self.flatten_state_dict or not isinstance(getattr(metadata, "planner_data", None), dict):
        return original(self, state_dict, metadata, *args, **kwargs)
    from safe_modules._resume.templates import Completion

    completion = Completion(state_dict, metadata, keep_unsaved=getattr(self, "allow_partial_load", False))
    original(self, state_dict, metadata, *args, **kwargs)
    self.mappings.update({key: path for key, path in completion.paths.items() if key in self.mappings})
    for label in completion.changed:
        fire(ID, f"made {label} ask for the optimizer's state and settings that the checkpoint holds")
    for label in completion.unknown:
        warn(f"[{ID}] the saved optimizer state is not loaded into {label}, which is a copy or was built by hand")


FIX = Fix(
    id=ID,
    symptom=(
        "dcp.load into a new optimizer's state dict silently restores no moments and no initial_lr, or fails with "
        '"Missing key in checkpoint state_dict" for a parameter that has had no gradient.'
    ),
    cause="DCP reads exactly the entries that it is handed, and a new optimizer has other entries than the saved one.",
    remedy="Give the state dict the entries that the checkpoint lists, sharded like their parameters.",
    affected="torch 2.13",
    links=(
        "https://github.com/pytorch/pytorch/issues/140900",
        "https://github.com/pytorch/pytorch/issues/140898",
        "https://github.com/pytorch/pytorch/issues/192307",
    ),
    log_lines=("Missing key in checkpoint state_dict: ...state.",),
    hooks=(
        Hook("torch.optim.optimizer", "Optimizer.state_dict", _state_dict, parameters=("self",)),
        Hook(
            "torch.distributed.checkpoint.default_planner",
            "DefaultLoadPlanner.set_up_planner",
            _set_up_planner,
            parameters=("self", "state_dict", "metadata"),
        ),
        Hook(
            "torch.distributed.checkpoint.state_dict",
            "_get_optim_state_dict",
            _get_optim_state_dict,
            parameters=("model", "optimizers", "info"),
        ),
        Hook(
            "torch.distributed.fsdp.fully_sharded_data_parallel",
            "FullyShardedDataParallel.optim_state_dict",
            _optim_state_dict,
            parameters=("model", "optim"),
            optional=True,
        ),
    ),
    no_diff_because="A state dict does not lead back to its parameters, so upstream needs a new API, not a repair.",
)
