from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import BugReport, Fix, arguments_of
from safe_modules.fixes.deepspeed import zero3_uses_weights

FIX = Fix(
    id="peft.zero-empty-adapter",
    kinds=("refuses", "warns"),
    added_in="0.2.0",
    symptom="Under ZeRO-3, save_pretrained writes an adapter whose tensors have no elements, with a warning at most.",
    cause="Between steps, a partitioned parameter is an empty stand-in, and that is what the state dict holds.",
    remedy="Refuse before the adapter is written, or warn if the script has just gathered weights of its own.",
    affected="peft 0.16.0 to 0.22.0, at least",
    links=("https://github.com/huggingface/peft/issues/2892", "https://github.com/huggingface/trl/issues/4416"),
    no_diff_because="peft has chosen to warn, and to raise instead is its decision.",
    bug_report=BugReport(
        title="save_pretrained under ZeRO-3 writes an empty adapter, over a good one if there is one",
        proposal=(
            "The warning comes only for LoRA, and the file is written all the same. A tensor with no elements for a "
            "parameter whose ds_numel is positive is never a right save, so warn for every kind of adapter, and in "
            "time raise on the main process, before the file is opened. OpenRLHF calls it for the config alone, and "
            "would need a way to say so."
        ),
    ),
)


@FIX.wraps("peft.peft_model", "PeftModel.save_pretrained", "self", "save_directory")
def _save_pretrained(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(original, model, *args, **kwargs)
    if "deepspeed" not in sys.modules or not call.get("is_main_process", True):
        return original(model, *args, **kwargs)
    from safe_modules._deepspeed.stand_ins import saving

    with saving(model, call.get("save_directory")):
        return original(model, *args, **kwargs)


@FIX.wraps("peft.utils.save_and_load", "get_peft_model_state_dict")
def _adapter_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state_dict = original(*args, **kwargs)
    stand_ins = sys.modules.get("safe_modules._deepspeed.stand_ins")
    return stand_ins.vetted(state_dict, FIX) if stand_ins else state_dict


@FIX.on(zero3_uses_weights)
def _note_use(is_a_gather: bool) -> None:
    from safe_modules._deepspeed.stand_ins import note_use

    note_use(is_a_gather)
