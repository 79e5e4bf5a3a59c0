from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.engine.upstream import release_numbers

FIX = Fix(
    id="peft.fsdp-adapter-load",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="Resuming LoRA under FSDP1 silently starts from an untrained adapter.",
    cause=(
        "set_peft_model_state_dict takes FSDP's wrapper for a missing prefix, and looks the adapter's keys up in a "
        "state dict that is empty off rank 0."
    ),
    remedy="Match the keys against the names of the wrapped model's parameters, and raise if none fits.",
    affected="peft 0.20 to 0.22",
    relies_on=(
        Names("torch.distributed.fsdp._flat_param", "FlatParameter", "_fqns _shared_param_infos"),
        Names("torch.distributed.fsdp._flat_param", "FlatParamHandle", "flat_param"),
        Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle"),
        Names("torch.nn.modules.module", "Module", "_parameters"),
    ),
)


@FIX.wraps("peft.utils.save_and_load", "set_peft_model_state_dict", "model", "peft_model_state_dict", "adapter_name")
def _set_peft_model_state_dict(
    original: Callable[..., Any],
    /,
    model: Any,
    peft_model_state_dict: Any,
    adapter_name: str = "default",
    *args: Any,
    **kwargs: Any,
) -> Any:
    fsdp = sys.modules.get("torch.distributed.fsdp")
    is_wrapped = fsdp and any(isinstance(module, fsdp.FullyShardedDataParallel) for module in model.modules())
    if not is_wrapped or model.peft_config[adapter_name].is_prompt_learning:
        return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)
    from safe_modules._peft.fsdp_names import with_model_names

    load = model.load_state_dict

    def load_state_dict(state_dict: Any, *load_args: Any, **load_kwargs: Any) -> Any:
        renamed = with_model_names(model, state_dict, adapter_name)
        if count := len(renamed.keys() - state_dict.keys()):
            FIX.repaired(f"loaded {count} weights of the adapter {adapter_name!r} that peft had named wrongly")
        return load(renamed, *load_args, **load_kwargs)

    with shadowed(model, "load_state_dict", load_state_dict):
        return original(model, peft_model_state_dict, adapter_name, *args, **kwargs)


@FIX.probe
def _is_newer_than_the_last_sound_release() -> bool:
    """The fault came with a change of naming that cannot be tried without FSDP, and old releases do not change."""
    return release_numbers(sys.modules["peft"].__version__)[:2] > (0, 16)
