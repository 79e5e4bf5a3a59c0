from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks, random_tensor


def gradients(device: str, reentrant: bool | None, switches_inside: bool = False) -> Tensor:
    torch.manual_seed(0)
    config = LoraConfig(target_modules=["0", "2"], init_lora_weights=False)
    model: Any = get_peft_model(nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), config, "first")
    model.add_adapter("second", config)
    adapters = [parameter for name, parameter in model.to(device).named_parameters() if "lora" in name]

    def select(name: str) -> None:
        model.set_adapter(name)
        for parameter in adapters:  # `set_adapter` freezes the others.
            parameter.requires_grad_()

    def block(x: Tensor, name: str) -> Tensor:
        if switches_inside:
            select(name)
        return model(x)

    losses = []
    for seed, name in enumerate(("first", "second")):
        select(name)
        x = random_tensor(2, 4, seed=seed, device=device).requires_grad_()
        losses.append(
            (block(x, name) if reentrant is None else checkpoint(block, x, name, use_reentrant=reentrant)).square()
        )
    torch.stack(losses).sum().backward()
    return torch.cat([(torch.zeros_like(p) if p.grad is None else p.grad).flatten() for p in adapters]).cpu()


def checkpointed_switch(device: str) -> Outcome:
    """Two adapters that each see one input get the same gradients with activation checkpointing as without."""
    expected, *others = (on_ranks(gradients, 1, device, reentrant)[0] for reentrant in (None, True, False))
    error = max(float((got - expected).norm() / expected.norm()) for got in others)
    return Outcome(error < 1e-6, f"gradients are off by {error:.0%}")


def disable_adapter(device: str) -> Outcome:
    """An adapter's weight that is frozen before `disable_adapter()` is frozen after it."""
    model = get_peft_model(nn.Sequential(nn.Linear(4, 4)).to(device), LoraConfig(r=2, target_modules=["0"]))
    frozen = [each.requires_grad_(False) for name, each in model.named_parameters() if "lora_A" in name]
    with model.disable_adapter():
        pass
    thawed = sum(each.requires_grad for each in frozen)
    return Outcome(not thawed, f"{thawed} of {len(frozen)} frozen weights have become trainable")
