from typing import Any

import torch
import torch.distributed as dist
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import Tensor, nn

from safe_modules.fixes._repro import Outcome
from safe_modules.fixes._repro.ranks import on_ranks, whole
from safe_modules.fixes.fsdp.repro.torch import loss_of, outputs_of, two_layers
from safe_modules.testing import enable_cpu_fsdp


def prepare(device: str, frozen: str = "0.bias") -> tuple[Any, Any, Any]:
    if dist.get_world_size() == 1:
        accelerator = Accelerator(cpu=device == "cpu")
    else:
        if device == "cpu":
            enable_cpu_fsdp()
        accelerator = Accelerator(fsdp_plugin=FullyShardedDataParallelPlugin(1, use_orig_params=True))
    model = two_layers(device)
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(not name.startswith(frozen))
    return accelerator, *accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))


def _train(device: str) -> Tensor:
    accelerator, model, optimizer = prepare(device)
    for step in range(3):
        optimizer.zero_grad()
        accelerator.backward(loss_of(model, step, device))
        accelerator.clip_grad_norm_([each for each in model.parameters() if each.requires_grad], 0.1)
        optimizer.step()
    return outputs_of(model, device)


def fsdp_clip_subset(device: str) -> Outcome:
    """Under FSDP1, `accelerator.clip_grad_norm_` on the trainable parameters clips as one process does."""
    gap = float((on_ranks(_train, 2, device)[0] - on_ranks(_train, 1, device)[0]).abs().max())
    return Outcome(gap < 1e-5, f"outputs differ from one process by {gap:.1e}")


class Block(nn.Sequential):
    def __init__(self, dropout: float) -> None:
        super().__init__(nn.Sequential(nn.Linear(8, 8), nn.Dropout(dropout), nn.Linear(8, 8)))


def gradient_with_dropout(device: str, checkpointing: bool, dropout: float = 0.5) -> Tensor:
    if device == "cpu":
        enable_cpu_fsdp()
    wrapping = {"auto_wrap_policy": "transformer_based_wrap", "transformer_cls_names_to_wrap": ["Block"]}
    plugin = FullyShardedDataParallelPlugin(2, activation_checkpointing=checkpointing, **wrapping)
    accelerator = Accelerator(fsdp_plugin=plugin)
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(8, 8), Block(dropout), Block(dropout))
    model, _ = accelerator.prepare(model, torch.optim.SGD(model.parameters(), lr=1.0))
    accelerator.backward(loss_of(model, 0, device))
    return torch.cat([whole(each.grad).flatten() for each in model.parameters()])


def fsdp2_checkpoint_rng(device: str) -> Outcome:
    """Under FSDP2, `activation_checkpointing` leaves the gradient of a model with dropout as it is."""
    expected, got = (on_ranks(gradient_with_dropout, 2, device, each)[0] for each in (False, True))
    error = float((got - expected).norm() / expected.norm())
    return Outcome(error < 1e-6, f"the gradient is off by {error:.1e} of its norm")
