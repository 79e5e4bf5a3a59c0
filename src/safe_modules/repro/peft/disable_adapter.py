"""An adapter's weight that is frozen before `disable_adapter()` is frozen after it."""

from peft import LoraConfig, get_peft_model
from torch import nn

from safe_modules.repro import Outcome


def check(device: str) -> Outcome:
    model = get_peft_model(nn.Sequential(nn.Linear(4, 4)).to(device), LoraConfig(r=2, target_modules=["0"]))
    frozen = [each.requires_grad_(False) for name, each in model.named_parameters() if "lora_A" in name]
    with model.disable_adapter():
        pass
    thawed = sum(each.requires_grad for each in frozen)
    return Outcome(not thawed, f"{thawed} of {len(frozen)} frozen weights have become trainable")
