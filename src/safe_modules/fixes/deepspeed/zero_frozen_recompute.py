from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import PARAMETERS

_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"

FIX = Fix(
    id="deepspeed.zero-frozen-recompute",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="ZeRO-3 with frozen parameters and use_reentrant=False dies with a CheckpointError about metadata.",
    cause="Checkpointing keeps a frozen parameter itself, and compares its shape after ZeRO-3 has emptied it again.",
    remedy="When that comparison fails, repeat it with each ZeRO-3 parameter's full shape.",
    affected="deepspeed 0.17.2 to 0.19.2, at least; not 0.20.3",
    links=(
        "https://github.com/huggingface/transformers/issues/47254",
        "https://github.com/deepspeedai/DeepSpeed/pull/8148",
    ),
    log_lines=("Recomputed values for the following tensors have different metadata",),
    relies_on=(
        Names("torch.utils.checkpoint", "_CheckpointFrame", "metadata_fn"),
        Names(PARAMETERS, "Init", "ds_shape"),
        Names(_COORDINATOR, "", "PartitionedParameterCoordinator"),
    ),
    no_diff_because="DeepSpeed has merged its own fix.",
)
FIX.probed_module = _COORDINATOR


@FIX.wraps("torch.utils.checkpoint", "_CheckpointFrame.check_recomputed_tensors_match")
def _check_recomputed(original: Callable[..., None], frame: Any, /, *args: Any, **kwargs: Any) -> None:
    from torch.utils.checkpoint import CheckpointError

    try:
        return original(frame, *args, **kwargs)
    except CheckpointError:
        describe = frame.metadata_fn
        if describe is None:
            raise

    def describe_as_gathered(tensor: Any) -> Any:
        description = describe(tensor)
        return {**description, "shape": tensor.ds_shape} if hasattr(tensor, "ds_shape") else description

    frame.metadata_fn = describe_as_gathered
    try:
        original(frame, *args, **kwargs)  # Any real difference raises again.
    finally:
        frame.metadata_fn = describe
    FIX.repaired(
        "let activation checkpointing accept a frozen ZeRO-3 parameter, which is gathered again before its use"
    )


@FIX.probe
def _releases_frozen_parameters_early() -> bool:
    """DeepSpeed's own fix keeps them gathered until backward has left the module that recomputed them."""
    return not hasattr(sys.modules[_COORDINATOR], "update_recompute_parameters")
