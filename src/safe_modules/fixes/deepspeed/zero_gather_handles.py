from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook

ID = "deepspeed.zero-gather-handles"
_MODULE = "deepspeed.runtime.zero.partition_parameters"


def _gather(original: Callable[..., None], init: Any, /, param_list: Any, *args: Any, **kwargs: Any) -> None:
    import torch.distributed as dist

    # NCCL finishes a group's collectives in order. Whether stock would have lost the race is unknown, so no `fire`.
    if len(param_list) < 2 or dist.get_backend(init.ds_process_group) == "nccl":
        return original(init, param_list, *args, **kwargs)
    for parameter in param_list:
        original(init, [parameter], *args, **kwargs)


def _waits_for_the_last_only() -> bool:
    try:  # `inspect.getsource` would take a quarter of the time that `patch_all()` may.
        with open(str(sys.modules[_MODULE].__file__), "rb") as source:
            return b"launch_handles[-1].wait()" in source.read()
    except OSError:
        return True  # The remedy does a sound release no harm.


FIX = Fix(
    id=ID,
    symptom="ZeRO-3 on gloo gives NaN or garbage weights in some runs and not in others.",
    cause="It starts one gather for each parameter, and waits only for the last.",
    remedy="Wait for each gather, on back ends that do not finish them in order.",
    affected="deepspeed 0.17.2; not 0.20.3",
    links=(),
    hooks=(Hook(_MODULE, "Init._allgather_params_coalesced", _gather, ("self", "param_list")),),
    is_needed=_waits_for_the_last_only,
    no_diff_because="DeepSpeed has repaired it.",
)
