"""Optimizer state that accelerate loses under FSDP: at a sharded load, and when `prepare` replaces the parameters."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names, arguments_of
from safe_modules.fixes._shared import RANKS, ranks_of_accelerator

RESUME = Fix(
    id="accelerate.fsdp-optimizer-resume",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    changes_results=True,
    symptom="The loss jumps after resuming FSDP from a sharded checkpoint: the optimizer has silently started afresh.",
    cause="load_fsdp_optimizer reads only the entries that the new optimizer already has, and it has none.",
    remedy="Read the entries that the checkpoint lists, each rank its own shard, and refuse state that does not fit.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3971",
        "https://github.com/huggingface/accelerate/issues/3896",
    ),
    relies_on=(
        *RANKS,
        Names("torch.optim.optimizer", "Optimizer", "_optimizer_step_pre_hooks _optimizer_step_post_hooks"),
        Names(
            "torch.distributed.fsdp._flat_param",
            "FlatParameter",
            "_fqns? _shapes? _shard_param_infos? _params? _param_extensions?",
        ),
        Names(
            "torch.distributed.fsdp._flat_param",
            "_ShardParamInfo",
            "in_shard offset_in_shard intra_param_start_idx intra_param_end_idx",
        ),
        Names("torch.distributed.fsdp.fully_sharded_data_parallel", "FullyShardedDataParallel", "_flat_param"),
    ),
    acts_together=True,
)


_PARAMETERS = ("fsdp_plugin", "accelerator", "optimizer", "model", "input_dir", "optimizer_index")
_KNOWN_ARGUMENTS = {*_PARAMETERS, "adapter_only", "use_dcp"}


@RESUME.wraps("accelerate.utils.fsdp_utils", "load_fsdp_optimizer", *_PARAMETERS)
def _load_fsdp_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.checkpoint import load_optimizer

    call = arguments_of(original, *args, **kwargs)
    if call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT" or not call.get("use_dcp", True):
        return _load_as_stock(functools.partial(original, *args, **kwargs), call)
    accelerator = call["accelerator"]
    if unknown := call.keys() - _KNOWN_ARGUMENTS:
        RESUME.tell(
            f"does not know load_fsdp_optimizer's {', '.join(unknown)}, so the optimizer may start afresh. "
            "Upgrade safe_modules, or call safe_modules.checkpoint.load_optimizer."
        )
        return original(*args, **kwargs)
    ranks = ranks_of_accelerator(accelerator)
    ranks.announce(RESUME.id)
    accelerator.wait_for_everyone()  # As stock begins.
    if not ranks.all_have(RESUME.id, have_met=True):
        with shadowed(accelerator, "wait_for_everyone", lambda: None):
            return original(*args, **kwargs)
    load_optimizer(call["model"], call["optimizer"], call["input_dir"], index=call.get("optimizer_index", 0))
    if not _stock_would_do(original, call["fsdp_plugin"], call["optimizer"]):
        RESUME.repaired(f"restored the optimizer's state from the sharded checkpoint {call['input_dir']}")


def _load_as_stock(load: Callable[[], None], call: dict[str, Any]) -> None:
    """A checkpoint from before the first step has no moments to lose, so the load is tried first."""
    if (reason := _why_state_is_lost(call)) is None:
        return load()
    cause = None
    try:
        load()
    except (TypeError, AttributeError, ValueError) as error:  # FSDP1 meets a dict where it expects a tensor.
        cause = error
    is_full = call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT"
    if cause or (is_full and any(call["optimizer"].state.values())):
        raise RESUME.refusal(f"the optimizer's state cannot be restored: {reason}", ValueError) from cause


@RESUME.wraps("accelerate.utils.fsdp_utils", "save_fsdp_optimizer", *_PARAMETERS[:4])
def _save_fsdp_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    if reason := _why_state_is_lost(arguments_of(original, *args, **kwargs)):
        RESUME.warn(f"this checkpoint's optimizer state will not load: {reason}")
    return original(*args, **kwargs)


def _why_state_is_lost(call: dict[str, Any]) -> str | None:
    from safe_modules.checkpoint._bitsandbytes import LOST_UNDER_FSDP1, hides_state_from_fsdp1
    from safe_modules.checkpoint._rehearsal import without_accelerate

    return LOST_UNDER_FSDP1 if hides_state_from_fsdp1(call["model"], without_accelerate(call["optimizer"])) else None


def _stock_would_do(original: Callable[..., None], plugin: Any, optimizer: Any) -> bool:
    """Later releases give an FSDP2 optimizer state to load into, which fits if every parameter had some."""
    import inspect

    has_repair = plugin.fsdp_version == 2 and "get_optimizer_state_dict" in inspect.unwrap(original).__code__.co_names
    parameters = (parameter for group in optimizer.param_groups for parameter in group["params"])
    return has_repair and all(bool(optimizer.state.get(p)) == p.requires_grad for p in parameters)


EARLY_STATE = Fix(
    id="accelerate.fsdp2-early-state",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        "Under FSDP2, save_state raises a bare KeyError with Adagrad, and optimizer state that was loaded before "
        "prepare is silently left behind. In accelerate 1.7, prepare itself raises."
    ),
    cause="prepare puts sharded parameters into the optimizer's groups, but leaves its state under the old ones.",
    remedy="Shard that state like the new parameters, and file it under them.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3855",
        "https://github.com/huggingface/accelerate/pull/4142",
    ),
    log_lines=("param_mappings[id(k)]\nKeyError: ",),
)


@EARLY_STATE.wraps("accelerate.accelerator", "Accelerator.prepare")
def _prepare(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not getattr(accelerator, "is_fsdp2", False):
        return original(accelerator, *args, **kwargs)
    from safe_modules.checkpoint._rehearsal import without_accelerate
    from safe_modules.fixes.resume._replaced_parameters import move_state

    optimizers = [without_accelerate(each) for each in args if isinstance(each, sys.modules["torch.optim"].Optimizer)]
    with_state = [
        (optimizer, number, position, parameter)
        for optimizer in optimizers
        for number, group in enumerate(optimizer.param_groups)
        for position, parameter in enumerate(group["params"])
        if getattr(optimizer, "state", {}).get(parameter)
    ]
    prepared = original(accelerator, *args, **kwargs)
    for optimizer, number, position, old in with_state:
        group = optimizer.param_groups[number]
        new = group["params"][position]
        if hasattr(new, "device_mesh") and old in optimizer.state and new not in optimizer.state:
            kind = type(optimizer).__name__
            if move_state(optimizer, group, old, new):
                EARLY_STATE.repaired(f"moved the state that {kind} had before prepare to the sharded parameters")
            else:
                EARLY_STATE.warn(
                    f"{kind} had state before prepare, which is left behind. If you loaded it, do that after prepare."
                )
    return prepared


@EARLY_STATE.wraps("accelerate.accelerator", "Accelerator.prepare_optimizer", "self", "optimizer")
def _prepare_optimizer(
    original: Callable[..., Any], accelerator: Any, /, optimizer: Any, *args: Any, **kwargs: Any
) -> Any:
    """accelerate 1.7 has put placeholders into the groups by now, and would fail to find the state's parameters."""
    if not (getattr(accelerator, "is_fsdp2", False) and getattr(optimizer, "state", None)):
        return original(accelerator, optimizer, *args, **kwargs)
    grouped = {parameter for group in optimizer.param_groups for parameter in group["params"]}
    displaced = [key for key in optimizer.state if isinstance(key, sys.modules["torch"].Tensor) and key not in grouped]
    set_aside = {parameter: optimizer.state.pop(parameter) for parameter in displaced}
    try:
        return original(accelerator, optimizer, *args, **kwargs)
    finally:
        optimizer.state.update(set_aside)
