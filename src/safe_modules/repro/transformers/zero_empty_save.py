"""Under ZeRO-3, `save_pretrained` writes the weights, or raises before it has written any."""

from safe_modules.repro import Outcome
from safe_modules.repro._zero_saves import check_save, tiny_llama


def check(device: str) -> Outcome:
    return check_save(device, tiny_llama)
