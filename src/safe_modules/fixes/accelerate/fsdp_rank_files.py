from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._calls import arguments_of

ID = "accelerate.fsdp-rank-files"
_MODULE = "accelerate.utils.fsdp_utils"


def _load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:

    call = arguments_of(original, *args, **kwargs)
    if call.get("use_dcp", True) or call["fsdp_plugin"].state_dict_type.name == "FULL_STATE_DICT":
        return original(*args, **kwargs)
    from safe_modules._resume.rank_files import sharded_tensors_allowed

    uses: list[None] = []
    with sharded_tensors_allowed(call["model"], lambda: uses.append(None)):
        result = original(*args, **kwargs)
    if uses:
        fire(ID, f"read the sharded tensors in {call['input_dir']}, with weights_only left on")
    return result


def _has_the_option() -> bool:
    import inspect

    return "use_dcp" in inspect.signature(sys.modules[_MODULE].load_fsdp_model).parameters


FIX = Fix(
    id=ID,
    symptom='An FSDP1 checkpoint saved with use_dcp=False cannot be read back: "Weights only load failed".',
    cause="The per-rank files hold ShardedTensors, which torch.load(weights_only=True) refuses.",
    remedy="Allow their classes during the load, and a stand-in for getattr that yields only their one nested class.",
    affected="accelerate 1.16.0",
    links=(),
    log_lines=("Unsupported global: GLOBAL ...ShardedTensor",),
    hooks=(
        Hook(_MODULE, "load_fsdp_model", _load, parameters=("fsdp_plugin", "accelerator", "model", "input_dir")),
        Hook(
            _MODULE,
            "load_fsdp_optimizer",
            _load,
            parameters=("fsdp_plugin", "accelerator", "optimizer", "model", "input_dir"),
        ),
    ),
    is_needed=_has_the_option,
)
