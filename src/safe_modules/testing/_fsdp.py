"""Lets accelerate and Trainer run FSDP on CPU ranks."""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import arguments_of
from safe_modules.engine.site import wrap_for_good


def enable_cpu_fsdp() -> None:
    """Make accelerate and Trainer use real FSDP1 or FSDP2 on gloo ranks. For tests only: there is no undo.

    Call it on each rank, once the process group exists and before `Accelerator` or `TrainingArguments` is
    created. Leave `cpu`, `use_cpu`, `sync_module_states` and `cpu_ram_efficient_loading` off.
    Sharding, collectives, saving and loading remain the libraries' own.
    """
    os.environ["ACCELERATE_TORCH_DEVICE"] = "cpu"
    _wrap_the_libraries()


@functools.cache
def _wrap_the_libraries() -> None:
    from accelerate import DistributedType
    from torch.distributed.fsdp import _flat_param, _optim_utils

    # accelerate considers FSDP only once it has found several accelerators.
    several_devices = "gloo", DistributedType.MULTI_GPU
    wrap_for_good("accelerate.state", "PartialState._prepare_backend", lambda *args, **kwargs: several_devices)

    # When FSDP1 offloads a state dict it frees or reuses the source, expecting `.cpu()` to have copied it.
    # With the move skipped, it clones.
    def without_offload(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return original(**arguments_of(original, *args, **kwargs) | {"cpu_offload": False})

    wrap_for_good(_optim_utils.__name__, "_unflatten_orig_param_states", without_offload)
    wrap_for_good(_flat_param.__name__, "FlatParamHandle.to_cpu", lambda *args: contextlib.nullcontext())
