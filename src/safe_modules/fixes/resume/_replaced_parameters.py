"""Takes an optimizer's state along when its parameters are replaced by sharded ones."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor
from torch.optim import Adagrad, Optimizer


@torch.no_grad()
def move_state(optimizer: Optimizer, group: dict[str, Any], old: Tensor, new: DTensor) -> bool:
    """Returns whether it could. torch's optimizers lay state out like its parameter; others may step local shards."""
    if not type(optimizer).step.__module__.startswith("torch.optim."):
        return False
    state = dict(optimizer.state[old])
    if isinstance(optimizer, Adagrad) and (state["step"].is_meta or not state["step"]):
        # Made anew, since the model may have been on the meta device, or in another dtype.
        state["step"] = torch.zeros_like(state["step"], device="cpu")
        state["sum"] = torch.full_like(new, optimizer.defaults["initial_accumulator_value"])
    for name, value in state.items():
        if not isinstance(value, Tensor) or (isinstance(value, DTensor) and value.device_mesh == new.device_mesh):
            continue
        if value.dim() == 0:
            state[name] = value.to(new.device) if group.get("fused") or group.get("capturable") else value
        elif type(value) is Tensor and value.shape == new.shape and value.is_floating_point() and not value.is_meta:
            value = value.to(new.dtype) if value.dtype == old.dtype else value
            state[name] = distribute_tensor(value, new.device_mesh, new.placements, src_data_rank=None)
        else:
            return False
    del optimizer.state[old]
    optimizer.state[new] = state
    return True
