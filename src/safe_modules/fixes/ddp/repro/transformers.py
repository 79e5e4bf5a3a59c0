import os
import tempfile
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

from safe_modules.fixes._repro import Outcome, fault_if_raises
from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.fixes._repro.trainer import SIZES, quiet_trainer, token_data, weights


class Wrapped(nn.Module):
    """Like a `PeftModel`, it is no `PreTrainedModel`."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Tensor, labels: Tensor) -> Any:
        return self.model(input_ids, labels=labels)


def train(
    device: str, wrap: Callable[[Any], nn.Module], reentrant: bool, find_unused: bool | None
) -> tuple[Tensor, Any]:
    """Returns the weights, and DDP's `find_unused_parameters`."""
    if (ranks := dist.get_world_size()) == 1:
        del os.environ["LOCAL_RANK"]
    torch.manual_seed(0)
    model = LlamaForCausalLM(LlamaConfig(**SIZES, use_cache=False))
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    settings: dict[str, Any] = {"max_steps": 3, "optim": "sgd", "learning_rate": 0.5, "save_strategy": "no"}
    settings |= {"per_device_train_batch_size": 6 // ranks, "ddp_find_unused_parameters": find_unused}
    with tempfile.TemporaryDirectory() as folder:
        trainer = quiet_trainer(device, folder, wrap(model), token_data()[:6], **settings)
        trainer.train()
    return weights(trainer.model), getattr(trainer.model_wrapped, "find_unused_parameters", None)


@fault_if_raises("ready only once")
def ddp_reentrant(device: str) -> Outcome:
    """Trainer with a wrapped model under reentrant checkpointing ends on the weights of one process."""
    expected, got = (on_ranks(train, ranks, device, Wrapped, True, None)[0][0] for ranks in (1, 2))
    gap = float((got - expected).abs().max())
    return Outcome(gap < 1e-5, f"weights differ from one process by {gap:.1e}")
