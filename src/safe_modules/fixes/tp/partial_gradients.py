"""Gradients of which each rank computes only its own part, and that nothing sums."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.tp._sharding import (
    HOOKED,
    PLAIN_SINCE,
    WRAPPED,
    WRAPPED_SINCE,
    Sharded,
    announce,
    sum_after_the_script,
    sum_norm_gradients,
    torch_shards,
    transformers_shards,
)

TORCH_NORMS = Fix(
    id="torch.parallelize-norm-gradients",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="After parallelize_module, the gradients of q_norm and k_norm are wrong, with no error.",
    cause="All heads share these norms, so a rank sees only its own heads' part of the gradient, and nothing sums it.",
    remedy="Sum the gradient over the ranks before it is used, unless the plan or the script has already done so.",
)


TORCH_NORMS.on(torch_shards)(functools.partial(sum_norm_gradients, TORCH_NORMS))
sum_after_the_script(TORCH_NORMS)


NORMS = Fix(
    id="transformers.tp-norm-gradients",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="Under tensor parallelism the gradients of q_norm and k_norm are wrong, with no error.",
    cause=(
        "A rank sees only its own heads' part. transformers up to 5.2 never sums the parts; later ones sum all of "
        ".grad after each backward, so earlier micro-batches count once more for every rank."
    ),
    remedy="Sum each micro-batch's part over the ranks once, unless the script has already done so.",
)


NORMS.on(transformers_shards())(functools.partial(sum_norm_gradients, NORMS))
sum_after_the_script(NORMS)


_STYLE = "ReplicatedWithGradAllReduce"


@NORMS.wraps(WRAPPED, f"{_STYLE}.install_forward", "self", "module", "mesh", new_in=WRAPPED_SINCE)
@NORMS.wraps(
    HOOKED, f"{_STYLE}.prepare_module_tp", "self", "module", "device_mesh", new_in="5.3", gone_in=WRAPPED_SINCE
)
def _install_style(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Makes the same all-reduce as the style would, but of the new gradient alone."""
    from safe_modules.nn._tp.exchange import Team
    from safe_modules.nn._tp.shared_gradients import sum_gradients

    if len(args) != 3 or kwargs.keys() - {"config", "mesh_manager"}:
        return original(*args, **kwargs)
    _, module, mesh = args
    sum_gradients(module, Team(mesh.get_group()), on_sum=_note_accumulation, surely_partial=True)
    return module


def _note_accumulation(parameter: Any) -> None:
    if parameter.grad is not None:
        NORMS.repaired("summed only this micro-batch's gradient of a per-head norm, not the accumulated one")


GATHER = Fix(
    id="transformers.tp-gather-gradients",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom='Mixtures of experts such as ernie4_5_moe get wrong gradients with tp_plan="auto", with no error.',
    cause="The gather style sums a block's output over the ranks, but not the gradients of its input and its router.",
    remedy="Sum them, unless the script does. Where a plan shards single parameters of the block, warn in backward.",
    relies_on=(Names("transformers.modeling_utils", "PreTrainedModel", "_tp_plan"),),
    only_where_targets_exist=True,
)

_SLICED = ("local_colwise", "local_rowwise")


@GATHER.on(transformers_shards(until=PLAIN_SINCE))
def _complete(sharded: Sharded) -> None:
    from safe_modules.nn._tp.gathered import at_backward, complete_gradients

    styles = {module: module._hf_tp_plan for module in sharded.styles} if sharded.mesh.size() > 1 else {}
    for name, block in sharded.model.named_modules():
        if styles.get(block) != "gather":
            continue
        sliced = {module for module in block.modules() if styles.get(module) in _SLICED}
        others = {styles.get(module) for module in block.modules() if module is not block} - {*_SLICED, "local", None}
        parameters = (re.sub(r"\d+", "*", each) for each, _ in block.named_parameters(name))
        if sliced and not others and sharded.model._tp_plan.keys().isdisjoint(parameters):
            complete_gradients(block, sliced, sharded.mesh, announce(GATHER, sharded.mesh.get_group()), _note_sum)
        else:
            at_backward(block, functools.partial(_warn, name))


sum_after_the_script(GATHER)


def _note_sum(_: Any) -> None:
    GATHER.repaired("summed the gradients that leave a block of experts")


def _warn(name: str, gradient: Any) -> None:
    GATHER.warn(
        f"{name}: this plan is right only for inference, since backward leaves each rank with a part of the gradients. "
        "Unless the script sums them, train with transformers 5.1 or later, or without tp_plan.",
        topic="backward",
    )
