from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, arguments_of

_MODULE = "transformers.modeling_utils"

FIX = Fix(
    id="transformers.zero-empty-save",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom="Under ZeRO-3, save_pretrained returns normally, and has written tensors with no elements.",
    cause="Between steps, a partitioned parameter is an empty stand-in, and that is what the state dict holds.",
    remedy="Refuse before any weights are written or removed. Gathering would hang a save that one rank makes alone.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7900", "https://github.com/huggingface/trl/issues/4416"),
)


@FIX.wraps(_MODULE, "PreTrainedModel.save_pretrained", "self", "save_directory", "is_main_process")
def _save_pretrained(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    is_main = arguments_of(original, model, *args, **kwargs).get("is_main_process", True)
    if "deepspeed" not in sys.modules or not getattr(model, "should_save_on_this_rank", bool)(is_main):
        return original(model, *args, **kwargs)
    from safe_modules._deepspeed.stand_ins import saving

    with saving(model):
        return original(model, *args, **kwargs)


@FIX.wraps(_MODULE, "split_torch_state_dict_into_shards", "state_dict")
def _split(original: Callable[..., Any], /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Only here is it settled what gets saved."""
    if stand_ins := sys.modules.get("safe_modules._deepspeed.stand_ins"):
        stand_ins.refuse_stand_ins(state_dict, FIX)
    return original(state_dict, *args, **kwargs)
