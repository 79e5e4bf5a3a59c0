"""A sharded model's weights as one process would hold them."""

from __future__ import annotations

from typing import Any

from torch import Tensor, nn
from torch.distributed.tensor import DTensor


def full_state_dict(model: nn.Module) -> dict[str, Any]:
    """`model.state_dict()` with every DTensor gathered, on the CPU, for `save_pretrained(state_dict=...)`.

    Call it on every rank; each gets all of it. The device holds one whole tensor at a time, and tied weights stay tied.

    Raises:
        ValueError: Some shards are plain tensors, as under transformers 4's `local_colwise`.
    """
    for name, module in model.named_modules():
        is_sliced = (vars(module).get("_hf_tp_plan") or "").startswith("local_")
        if is_sliced and not all(isinstance(each, DTensor) for each in module.parameters(recurse=False)):
            raise ValueError(f"{name} holds its shards as plain tensors: call save_pretrained on every rank instead")
    state = model.state_dict(keep_vars=True)
    gathered: dict[Tensor, Tensor] = {}
    for name, value in state.items():
        if isinstance(value, Tensor):
            if value not in gathered:
                whole = value.detach()
                gathered[value] = (whole.full_tensor() if isinstance(whole, DTensor) else whole).cpu()
            state[name] = gathered[value]
    return state
