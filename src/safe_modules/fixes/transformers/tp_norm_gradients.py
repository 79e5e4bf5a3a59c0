from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    TRANSFORMERS_5,
    sum_after_the_script,
    sum_norm_gradients,
    transformers_shards,
)

FIX = Fix(
    id="transformers.tp-norm-gradients",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="Under tensor parallelism the gradients of q_norm and k_norm are wrong, with no error.",
    cause=(
        "A rank sees only its own heads' part. transformers 4 never sums the parts; 5 sums all of .grad after each "
        "backward, so earlier micro-batches count once more for every rank."
    ),
    remedy="Sum each micro-batch's part over the ranks once, unless the script has already done so.",
    affected="transformers 4.55.2 to 5.27.1, at least",
)


FIX.on(transformers_shards)(functools.partial(sum_norm_gradients, FIX))
sum_after_the_script(FIX)


@FIX.wraps(
    TRANSFORMERS_5,
    "ReplicatedWithGradAllReduce.install_forward",
    "self",
    "module",
    "mesh",
    new_in="5.27.1",
)
def _install_forward(
    original: Callable[..., Any], style: Any, /, module: Any, mesh: Any, *args: Any, **kwargs: Any
) -> Any:
    """Makes the same all-reduce as the style would, but of the new gradient alone."""
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.shared_gradients import sum_gradients

    if args or kwargs.keys() - {"config", "mesh_manager"}:
        return original(style, module, mesh, *args, **kwargs)
    sum_gradients(module, Team(mesh.get_group()), on_sum=_note_accumulation, surely_partial=True)
    return module


def _note_accumulation(parameter: Any) -> None:
    if parameter.grad is not None:
        FIX.repaired("summed only this micro-batch's gradient of a per-head norm, not the accumulated one")
