"""A sharded model's weights as one process would hold them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` with every DTensor gathered, on the CPU, for `save_pretrained(state_dict=...)`.

    Call it on every rank; each gets all of it. The device holds one whole tensor at a time, and tied weights stay tied.
    """
    state = model.state_dict(keep_vars=True)
    gathered: dict[Tensor, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            if value not in gathered:
                whole = value.detach()
                gathered[value] = (whole.full_tensor() if isinstance(whole, DTensor) else whole).cpu()
            state[name] = gathered[value]
    return state
