from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names, arguments_of

_MODULE = "accelerate.utils.fsdp_utils"

FIX = Fix(
    id="accelerate.fsdp2-full-load",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="Resuming FSDP2 from FULL_STATE_DICT hangs or crashes in a collective.",
    cause="load_fsdp_model returns early on every rank but the first, which broadcasts the weights to nobody.",
    remedy="Let the ranks that returned early receive the broadcast.",
    affected="accelerate 1.7.0",
    relies_on=(Names(_MODULE, "", "_set_model_state_dict _prepare_sd_options is_peft_model"),),
    acts_together=True,
    no_diff_because="accelerate 1.16.0 does not have the fault.",
)


@FIX.wraps(_MODULE, "load_fsdp_model", "fsdp_plugin", "accelerator", "model")
def _load_fsdp_model(
    original: Callable[..., Any], /, fsdp_plugin: Any, accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:

    result = original(fsdp_plugin, accelerator, model, *args, **kwargs)
    is_full_fsdp2 = fsdp_plugin.fsdp_version == 2 and fsdp_plugin.state_dict_type.name == "FULL_STATE_DICT"
    if result is not None or not is_full_fsdp2 or accelerator.process_index == 0:
        return result
    utils = sys.modules[_MODULE]
    call = arguments_of(original, fsdp_plugin, accelerator, model, *args, **kwargs)
    if call.get("adapter_only") and utils.is_peft_model(model):
        raise FIX.refusal(
            "this accelerate restores an adapter under FSDP2 from FULL_STATE_DICT on rank 0 "
            "only. Use SHARDED_STATE_DICT or a newer accelerate."
        )
    FIX.repaired("loaded the weights that rank 0 sends in an FSDP2 resume, which accelerate skips on other ranks")
    return utils._set_model_state_dict(model, {}, sd_options=utils._prepare_sd_options(fsdp_plugin))


@FIX.probe
def _treats_fsdp2_like_fsdp1() -> bool:
    """The release that stopped returning early is the first whose function asks for `is_fsdp2`."""
    import inspect

    return "is_fsdp2" not in inspect.unwrap(sys.modules[_MODULE].load_fsdp_model).__code__.co_names
