"""Weights that have become NaN or infinite."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import DDP
from safe_modules.fixes.watch import LOOKING
from safe_modules.fixes.zero import PARAMETERS

NOT_FINITE = Fix(
    id="torch.non-finite-weights",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="Every rank's weights become NaN, the job trains on, and nothing says in which step or rank that began.",
    cause="One rank's NaN reaches all the others with the next reduction of the gradients.",
    remedy="Note which losses and gradients are not finite, and once the weights follow, name the first step and rank.",
    shared_lines=("Current loss scale already at minimum", "'grad_norm': nan", "'loss': nan"),
    relies_on=(*LOOKING, Names(PARAMETERS, "Init", "ds_tensor? ds_numel? ds_process_group final_location?")),
)


@NOT_FINITE.looks_at(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters")
def _reducer_is_built(original: Callable[..., None], ddp: Any, /, parameters: Any, *args: Any, **kwargs: Any) -> None:
    original(ddp, parameters, *args, **kwargs)
    NOT_FINITE.attempt(_follow_a_gradient, ddp, parameters)


def _follow_a_gradient(ddp: Any, parameters: Any) -> None:
    from safe_modules.fixes.watch import _finite

    _finite.follow_a_gradient(NOT_FINITE, ddp, parameters)
