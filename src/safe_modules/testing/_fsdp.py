"""Lets accelerate and Trainer run FSDP on CPU ranks."""

from __future__ import annotations

import contextlib
import inspect
import os
from typing import Any


def enable_cpu_fsdp() -> None:
    """Make accelerate and Trainer use real FSDP1 or FSDP2 on gloo ranks. For tests only: there is no undo.

    Call it on each rank, once the process group exists and before `Accelerator` or `TrainingArguments` is
    created. Leave `cpu`, `use_cpu`, `sync_module_states` and `cpu_ram_efficient_loading` off.
    Sharding, collectives, saving and loading remain the libraries' own.
    """
    from accelerate import DistributedType, PartialState
    from torch.distributed.fsdp import _flat_param, _optim_utils

    # accelerate considers FSDP only once it has found several accelerators.
    def several_devices(*args: Any, **kwargs: Any) -> tuple[str, Any]:
        return "gloo", DistributedType.MULTI_GPU

    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    PartialState._prepare_backend = several_devices

    # When FSDP1 offloads a state dict it frees or reuses the source, expecting `.cpu()` to have copied it.
    # With the move skipped, it clones.
    unflatten = inspect.unwrap(_optim_utils._unflatten_orig_param_states)

    def unflatten_without_offload(*args: Any, **kwargs: Any) -> None:
        call = inspect.signature(unflatten).bind(*args, **kwargs)
        unflatten(**{**call.arguments, "cpu_offload": False})

    unflatten_without_offload.__wrapped__ = unflatten  # type: ignore[attr-defined]
    _optim_utils._unflatten_orig_param_states = unflatten_without_offload
    _flat_param.FlatParamHandle.to_cpu = lambda self: contextlib.nullcontext()  # type: ignore[method-assign, assignment, return-value]
