from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import BugReport, Fix, arguments_of

FIX = Fix(
    id="peft.zero-empty-adapter",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom="Under ZeRO-3, save_pretrained writes an adapter whose tensors have no elements, with a warning at most.",
    cause="Between steps, a partitioned parameter is an empty stand-in, and that is what the state dict holds.",
    remedy="Refuse before the adapter is written. Gathering would hang a save that one rank makes alone.",
    affected="peft 0.16.0 to 0.22.0, at least",
    links=("https://github.com/huggingface/peft/issues/2892", "https://github.com/huggingface/trl/issues/4416"),
    no_diff_because="peft has chosen to warn, and to raise instead is its decision.",
    bug_report=BugReport(
        title="save_pretrained under ZeRO-3 writes an empty adapter, over a good one if there is one",
        proposal=(
            "The warning comes only for LoRA, and the file is written all the same. A tensor with no elements for a "
            "parameter whose ds_numel is positive is never a right save, so raise on the main process, before the "
            "file is opened."
        ),
    ),
)


@FIX.wraps("peft.peft_model", "PeftModel.save_pretrained", "self", "save_directory")
def _save_pretrained(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    if "deepspeed" not in sys.modules or not arguments_of(original, model, *args, **kwargs).get(
        "is_main_process", True
    ):
        return original(model, *args, **kwargs)
    from safe_modules._deepspeed.stand_ins import saving

    with saving(model):
        return original(model, *args, **kwargs)


@FIX.wraps("peft.utils.save_and_load", "get_peft_model_state_dict")
def _adapter_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state_dict = original(*args, **kwargs)
    if stand_ins := sys.modules.get("safe_modules._deepspeed.stand_ins"):
        stand_ins.refuse_stand_ins(state_dict, FIX)
    return state_dict
