"""Under ZeRO-3, `save_pretrained` writes the adapter's weights, or raises before it has written any."""

from typing import Any

from peft import LoraConfig, get_peft_model

from safe_modules.repro import Outcome
from safe_modules.repro._zero_saves import check_save, tiny_llama


def with_adapter() -> Any:
    return get_peft_model(tiny_llama(), LoraConfig(r=2, target_modules=["v_proj"]))


def check(device: str) -> Outcome:
    return check_save(device, with_adapter)
