"""`save_pretrained` under ZeRO-3 writes the empty tensors that stand for partitioned parameters."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, arguments_of
from safe_modules.fixes.zero import zero3_uses_weights

_MODULE = "transformers.modeling_utils"

MODEL = Fix(
    id="transformers.zero-empty-save",
    kinds=("refuses", "warns", "repairs"),
    added_in="0.2.0",
    symptom="Under ZeRO-3, save_pretrained returns normally, and has written tensors with no elements.",
    cause="Between steps, a partitioned parameter is an empty stand-in, and that is what the state dict holds.",
    remedy=(
        "Refuse before any weights are written, or warn if the script has just gathered weights of its own. In "
        "transformers 4, keep the other ranks from writing them over the main one's file."
    ),
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7900", "https://github.com/huggingface/trl/issues/4416"),
    log_lines=("copying a param with shape torch.Size([0]) from checkpoint && !lora_ && !distributed/fsdp",),
    shared_lines=("copying a param with shape torch.Size([0]) from checkpoint && !lora_",),
)


@MODEL.wraps(_MODULE, "PreTrainedModel.save_pretrained", "self", "save_directory", "is_main_process")
def _save_model(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(original, model, *args, **kwargs)
    is_main = getattr(model, "should_save_on_this_rank", bool)(call.get("is_main_process", True))
    writes = is_main or not hasattr(model, "should_save_on_this_rank")  # In transformers 4, every rank does.
    function_decides = "save_function" in call and not call.get("safe_serialization", True)  # As accelerate's does.
    if "deepspeed" not in sys.modules or not writes or function_decides:
        return original(model, *args, **kwargs)
    from safe_modules.fixes.zero._stand_ins import saving

    with saving(model, call.get("save_directory"), is_main):
        return original(model, *args, **kwargs)


@MODEL.wraps(_MODULE, "split_torch_state_dict_into_shards", "state_dict")
def _split(original: Callable[..., Any], /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """Only here is it settled what gets saved."""
    if stand_ins := sys.modules.get("safe_modules.fixes.zero._stand_ins"):
        state_dict = stand_ins.vetted(state_dict, MODEL)
    return original(state_dict, *args, **kwargs)


ADAPTER = Fix(
    id="peft.zero-empty-adapter",
    kinds=("refuses", "warns"),
    added_in="0.2.0",
    symptom="Under ZeRO-3, save_pretrained writes an adapter whose tensors have no elements, with a warning at most.",
    cause="Between steps, a partitioned parameter is an empty stand-in, and that is what the state dict holds.",
    remedy="Refuse before the adapter is written, or warn if the script has just gathered weights of its own.",
    links=("https://github.com/huggingface/peft/issues/2892", "https://github.com/huggingface/trl/issues/4416"),
    log_lines=("lora_...copying a param with shape torch.Size([0]) from checkpoint && !distributed/fsdp",),
    shared_lines=("lora_...copying a param with shape torch.Size([0]) from checkpoint",),
)


@ADAPTER.wraps("peft.peft_model", "PeftModel.save_pretrained", "self", "save_directory")
def _save_adapter(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    call = arguments_of(original, model, *args, **kwargs)
    if "deepspeed" not in sys.modules or not call.get("is_main_process", True):
        return original(model, *args, **kwargs)
    from safe_modules.fixes.zero._stand_ins import saving

    with saving(model, call.get("save_directory")):
        return original(model, *args, **kwargs)


@ADAPTER.wraps("peft.utils.save_and_load", "get_peft_model_state_dict")
def _adapter_state(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    state_dict = original(*args, **kwargs)
    stand_ins = sys.modules.get("safe_modules.fixes.zero._stand_ins")
    return stand_ins.vetted(state_dict, ADAPTER) if stand_ins else state_dict


@MODEL.on(zero3_uses_weights)
@ADAPTER.on(zero3_uses_weights)
def _note_use(is_a_gather: bool) -> None:
    from safe_modules.fixes.zero._stand_ins import note_use

    note_use(is_a_gather)
