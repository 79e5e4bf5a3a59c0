from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "deepspeed.zero-frozen-recompute"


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
    fire(ID, "let activation checkpointing accept a frozen ZeRO-3 parameter, which is gathered again before its use")


FIX = Fix(
    id=ID,
    symptom="ZeRO-3 with frozen parameters and use_reentrant=False dies with a CheckpointError about metadata.",
    cause="Checkpointing keeps a frozen parameter itself, and compares its shape after ZeRO-3 has emptied it again.",
    remedy="When that comparison fails, repeat it with each ZeRO-3 parameter's full shape.",
    affected="deepspeed 0.17.2 to 0.19.2, at least; not 0.20.3",
    links=(
        "https://github.com/huggingface/transformers/issues/47254",
        "https://github.com/deepspeedai/DeepSpeed/pull/8148",
    ),
    log_lines=("Recomputed values for the following tensors have different metadata",),
    hooks=(Hook("torch.utils.checkpoint", "_CheckpointFrame.check_recomputed_tensors_match", _check_recomputed),),
    no_diff_because="DeepSpeed has merged its own fix.",
)
