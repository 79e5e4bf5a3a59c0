from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, no_way_back
from safe_modules.engine.fix import BugReport, Fix
from safe_modules.fixes.torch import fsdp1_shards

FIX = Fix(
    id="torch.fsdp-clip-shards",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Under FSDP1, torch.nn.utils.clip_grad_norm_ silently scales each rank's shard by a factor of its own.",
    cause="A shard is a plain tensor, so the function takes its norm for that of the whole gradient.",
    remedy="Warn, and name FSDP's own method. One rank may call the function alone, so it cannot communicate.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/72548", "https://github.com/ContextualAI/HALOs/issues/15"),
    no_diff_because="Nothing on a parameter says that it is a shard, and such a mark is upstream's to design.",
    bug_report=BugReport(
        title="clip_grad_norm_ on an FSDP1 model clips by one shard's norm, with no warning",
        proposal=(
            "FSDP1 marks the parameters that it flattens, but under NO_SHARD and summon_full_params those are whole. "
            "Let it mark them while they are shards, and let clip_grad_norm_ warn about such a parameter, naming "
            "FullyShardedDataParallel.clip_grad_norm_."
        ),
    ),
)


@FIX.wraps("torch.nn.utils.clip_grad", "clip_grad_norm_", "parameters")
def _clip_grad_norm(original: Callable[..., Any], /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
    if is_being_traced() or (shards := sys.modules.get("safe_modules._fsdp.shards")) is None:
        return original(parameters, *args, **kwargs)
    with no_way_back():  # An iterator cannot be read again.
        listed = [parameters] if isinstance(parameters, sys.modules["torch"].Tensor) else list(parameters)
        if any(shards.by_sharding(listed)):
            FIX.warn(
                "torch.nn.utils.clip_grad_norm_ was given FSDP1's shards, so the norm is that of this rank's part. To "
                "clip or log the whole gradient, call model.clip_grad_norm_(max_norm) on every rank."
            )
    return original(listed or parameters, *args, **kwargs)  # torch warns of a generator that is empty.


@FIX.on(fsdp1_shards)
def _is_watched(unit: Any) -> None:
    """The moment itself is all that it takes."""
