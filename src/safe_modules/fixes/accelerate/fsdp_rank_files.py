from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of

_MODULE = "accelerate.utils.fsdp_utils"

FIX = Fix(
    id="accelerate.fsdp-rank-files",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom='An FSDP1 checkpoint saved with use_dcp=False cannot be read back: "Weights only load failed".',
    cause="The per-rank files hold ShardedTensors, which torch.load(weights_only=True) refuses.",
    remedy="Allow their classes during the load, and a stand-in for getattr that yields only their one nested class.",
    affected="accelerate 1.16.0",
    links=("https://github.com/huggingface/accelerate/pull/4105",),
    log_lines=("Unsupported global: GLOBAL ...ShardedTensor",),
    relies_on=(
        Names(_MODULE, "load_fsdp_model", "use_dcp", new_in="1.16.0"),
        Names("torch.distributed._shard.api", "", "_CURRENT_PROCESS_GROUP load_with_process_group"),
        Names("torch.distributed._shard.sharded_tensor.api", "ShardedTensor", "ProcessGroupState"),
        Names("torch.distributed.remote_device", "", "_remote_device"),
    ),
)


@FIX.wraps(_MODULE, "load_fsdp_optimizer", "fsdp_plugin", "accelerator", "optimizer", "model", "input_dir")
@FIX.wraps(_MODULE, "load_fsdp_model", "fsdp_plugin", "accelerator", "model", "input_dir")
def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(original, *args, **kwargs)
    if call.get("use_dcp", True) or call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT":
        return original(*args, **kwargs)
    from safe_modules._resume.rank_files import sharded_tensors_allowed

    uses: list[None] = []
    with sharded_tensors_allowed(call["model"], lambda: uses.append(None)):
        result = original(*args, **kwargs)
    if uses:
        FIX.repaired(f"read the sharded tensors in {call['input_dir']}, with weights_only left on")
    return result


@FIX.probe
def _has_the_option_unrepaired() -> bool:
    """`_load_rank_file` is the function that our diff adds."""
    import inspect

    module = sys.modules[_MODULE]
    return "use_dcp" in inspect.signature(module.load_fsdp_model).parameters and "_load_rank_file" not in vars(module)
