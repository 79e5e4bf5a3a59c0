from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import PARAMETERS

FIX = Fix(
    id="deepspeed.zero-gather-handles",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="ZeRO-3 on gloo gives NaN or garbage weights in some runs and not in others.",
    cause="It starts one gather for each parameter, and waits only for the last.",
    remedy="Wait for each gather, on back ends that do not finish them in order.",
    affected="deepspeed 0.17.2; not 0.20.3",
    relies_on=(Names(PARAMETERS, "Init", "ds_process_group"),),
    acts_together=True,
    no_diff_because="DeepSpeed has repaired it.",
)


@FIX.wraps(PARAMETERS, "Init._allgather_params_coalesced", "self", "param_list")
def _gather(original: Callable[..., None], init: Any, /, param_list: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules._runtime.ranks import uses_nccl

    # NCCL finishes a group's collectives in order. Elsewhere, whether stock would have lost the race is unknown, so
    # this counts as no intervention.
    if len(param_list) < 2 or uses_nccl(init.ds_process_group):
        return original(init, param_list, *args, **kwargs)
    for parameter in param_list:
        original(init, [parameter], *args, **kwargs)


@FIX.probe
def _waits_for_the_last_only() -> bool:
    """Short of finding the repair, it says yes: the remedy does a sound release no harm."""
    try:  # `inspect.getsource` would take a quarter of the time that `patch_all()` may.
        with open(str(sys.modules[PARAMETERS].__file__), "rb") as source:
            return b"for handle in launch_handles:" not in source.read()
    except OSError as error:
        signals.pass_on(error)
        return True
