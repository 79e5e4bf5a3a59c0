from typing import Any

from peft import LoraConfig, get_peft_model

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes.zero.repro.transformers import check_save, tiny_llama


def with_adapter() -> Any:
    return get_peft_model(tiny_llama(), LoraConfig(r=2, target_modules=["v_proj"]))


def zero_empty_adapter(device: str) -> Outcome:
    """Under ZeRO-3, `save_pretrained` writes the adapter's weights, or raises before it has written any."""
    return check_save(device, with_adapter)
