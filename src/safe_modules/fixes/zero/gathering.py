"""ZeRO-3 lets a parameter be read before it has been gathered, or after it has been released."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import PARAMETERS

HANDLES = Fix(
    id="deepspeed.zero-gather-handles",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="ZeRO-3 on gloo gives NaN or garbage weights in some runs and not in others.",
    cause="It starts one gather for each parameter, and waits only for the last.",
    remedy="Wait for each gather, on back ends that do not finish them in order.",
    relies_on=(Names(PARAMETERS, "Init", "ds_process_group"),),
    acts_together=True,
)


@HANDLES.wraps(PARAMETERS, "Init._allgather_params_coalesced", "self", "param_list")
def _gather(original: Callable[..., None], init: Any, /, param_list: Any, *args: Any, **kwargs: Any) -> None:
    from safe_modules._runtime.ranks import uses_nccl

    # NCCL finishes a group's collectives in order. Elsewhere, whether stock would have lost the race is unknown, so
    # this counts as no intervention.
    if len(param_list) < 2 or uses_nccl(init.ds_process_group):
        return original(init, param_list, *args, **kwargs)
    for parameter in param_list:
        original(init, [parameter], *args, **kwargs)


@HANDLES.probe
def _waits_for_the_last_only() -> bool:
    """Short of finding the repair, it says yes: the remedy does a sound release no harm."""
    try:  # `inspect.getsource` would take a quarter of the time that `patch_all()` may.
        with open(str(sys.modules[PARAMETERS].__file__), "rb") as source:
            return b"for handle in launch_handles:" not in source.read()
    except OSError as error:
        signals.pass_on(error)
        return True


_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"

RECOMPUTE = Fix(
    id="deepspeed.zero-frozen-recompute",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="ZeRO-3 with frozen parameters and use_reentrant=False dies with a CheckpointError about metadata.",
    cause="Checkpointing keeps a frozen parameter itself, and compares its shape after ZeRO-3 has emptied it again.",
    remedy="When that comparison fails, repeat it with each ZeRO-3 parameter's full shape.",
    links=(
        "https://github.com/huggingface/transformers/issues/47254",
        "https://github.com/deepspeedai/DeepSpeed/pull/8148",
    ),
    log_lines=(
        "recomputed ...'shape': torch.Size([0]) && Recomputed values for the following tensors && !distributed/fsdp",
        "recomputed ...'shape': [0] && Recomputed values for the following tensors && !distributed/fsdp",
    ),
    shared_lines=("Recomputed values for the following tensors && !recomputed ...'shape'",),
    relies_on=(
        Names("torch.utils.checkpoint", "_CheckpointFrame", "metadata_fn"),
        Names(PARAMETERS, "Init", "ds_shape?"),
        Names(_COORDINATOR, "", "PartitionedParameterCoordinator"),
    ),
)
RECOMPUTE.probed_module = _COORDINATOR


@RECOMPUTE.wraps("torch.utils.checkpoint", "_CheckpointFrame.check_recomputed_tensors_match")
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
    RECOMPUTE.repaired(
        "let activation checkpointing accept a frozen ZeRO-3 parameter, which is gathered again before its use"
    )


@RECOMPUTE.probe
def _releases_frozen_parameters_early() -> bool:
    """DeepSpeed's own fix keeps them gathered until backward has left the module that recomputed them."""
    return not hasattr(sys.modules[_COORDINATOR], "update_recompute_parameters")
