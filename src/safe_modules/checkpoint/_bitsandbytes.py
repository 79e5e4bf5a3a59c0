"""What is particular to the optimizers of bitsandbytes."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.fsdp import FullyShardedDataParallel
from torch.optim import Optimizer

WRAPPER = "__bnb_optimizer_quant_state__"
"""Its `state_dict` nests the moments under this key. Its `load_state_dict` takes them either way."""

LOST_UNDER_FSDP1 = (
    "bitsandbytes hides its moments from FSDP1, which therefore saves one rank's shard as if it were all of them. "
    "Resume from the weights alone, or train with one of torch's optimizers, or with DDP."
)


def is_bitsandbytes(optimizer: Optimizer) -> bool:
    return any(kind.__module__.startswith("bitsandbytes.") for kind in type(optimizer).__mro__)


def hides_state_from_fsdp1(model: nn.Module, optimizer: Optimizer) -> bool:
    """Older releases nest nothing."""
    is_nesting = getattr(optimizer, "_FSDP_WRAPPED_QUANT_STATE_KEY", None) == WRAPPER
    return is_nesting and any(
        unit.sharding_strategy.name != "NO_SHARD" for unit in FullyShardedDataParallel.fsdp_modules(model)
    )


def empty_state(parameter: Tensor, saved: dict[str, Any]) -> dict[str, Tensor]:
    """`saved` has the metadata of each tensor. The optimizer picks 8 or 32 bits by a parameter's identity, so a step
    on a stand-in would not show which.
    """
    state = {}
    for name, metadata in saved.items():
        # AdEMAMix stacks two moments. Any other shape than the parameter's is reported when it is read.
        is_moment = name in ("state1", "state2") and metadata.size != (2, *parameter.shape)
        state[name] = parameter.new_empty(
            parameter.shape if is_moment else metadata.size, dtype=metadata.properties.dtype
        )
    return state
