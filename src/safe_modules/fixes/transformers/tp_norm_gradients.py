from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._tensor_parallel import after_transformers_4, after_transformers_5, sum_norm_gradients

ID = "transformers.tp-norm-gradients"

_sum_unplanned_norms = functools.partial(sum_norm_gradients, ID)


def _install_forward(original: Callable[..., Any], style: Any, /, module: Any, mesh: Any, **kwargs: Any) -> Any:
    """Makes the same all-reduce as the style would, but of the new gradient alone."""
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.shared_gradients import sum_gradients

    sum_gradients(module, Team(mesh.get_group()), on_sum=_note_accumulation, surely_partial=True)
    return module


def _note_accumulation(parameter: Any) -> None:
    if parameter.grad is not None:
        fire(ID, "summed only this micro-batch's gradient of a per-head norm, not the accumulated one")


FIX = Fix(
    id=ID,
    symptom="Under tensor parallelism the gradients of q_norm and k_norm are wrong, with no error.",
    cause="A rank sees only its own heads' part. transformers 4 never sums the parts; 5 sums all of .grad after each "
    "backward, so earlier micro-batches count once more for every rank.",
    remedy="Sum each backward's contribution over the ranks, before it is accumulated.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=(),
    hooks=(
        after_transformers_5(_sum_unplanned_norms),
        after_transformers_4(_sum_unplanned_norms),
        Hook(
            "transformers.distributed.tensor_parallel",
            "ReplicatedWithGradAllReduce.install_forward",
            _install_forward,
            parameters=("self", "module", "mesh"),
            optional=True,
        ),
    ),
)
