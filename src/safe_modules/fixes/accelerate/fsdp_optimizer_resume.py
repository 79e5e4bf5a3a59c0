from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._calls import arguments_of
from safe_modules.fixes._ranks import announce

ID = "accelerate.fsdp-optimizer-resume"


def _load_fsdp_optimizer(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:

    from safe_modules.checkpoint import load_optimizer

    call = arguments_of(original, *args, **kwargs)
    if call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT" or not call.get("use_dcp", True):
        return original(*args, **kwargs)
    call["accelerator"].wait_for_everyone()
    announce(ID)(just_synchronised=True)
    load_optimizer(call["model"], call["optimizer"], call["input_dir"], index=call.get("optimizer_index", 0))
    fire(ID, f"restored the optimizer's state from the sharded checkpoint {call['input_dir']}")


FIX = Fix(
    id=ID,
    symptom="The loss jumps after resuming FSDP from a sharded checkpoint: the optimizer has silently started afresh.",
    cause="load_fsdp_optimizer reads only the entries that the new optimizer already has, and it has none.",
    remedy="Read the entries that the checkpoint lists, each rank its own shard, and refuse state that does not fit.",
    affected="accelerate 1.7.0 to 1.16.0 with FSDP1, and to 1.12 with FSDP2",
    links=(
        "https://github.com/huggingface/accelerate/issues/3971",
        "https://github.com/huggingface/accelerate/issues/3896",
    ),
    hooks=(
        Hook(
            "accelerate.utils.fsdp_utils",
            "load_fsdp_optimizer",
            _load_fsdp_optimizer,
            parameters=("fsdp_plugin", "accelerator", "optimizer", "model", "input_dir", "optimizer_index"),
        ),
    ),
)
