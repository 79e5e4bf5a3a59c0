from __future__ import annotations

import functools
import re
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._tensor_parallel import (
    TRANSFORMERS_4,
    Sharded,
    announce,
    sum_after_the_script,
    transformers_4_shards,
)

FIX = Fix(
    id="transformers.tp-gather-gradients",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom='Mixtures of experts such as ernie4_5_moe get wrong gradients with tp_plan="auto", with no error.',
    cause="The gather style sums a block's output over the ranks, but not the gradients of its input and its router.",
    remedy="Sum them, unless the script does. Where a plan shards single parameters of the block, warn in backward.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    relies_on=(Names(TRANSFORMERS_4, "distribute_model", "_tp_plan", gone_in="5"),),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)

_SLICED = ("local_colwise", "local_rowwise")


@FIX.on(transformers_4_shards)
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
            complete_gradients(block, sliced, sharded.mesh, announce(FIX, sharded.mesh.get_group()), _note_sum)
        else:
            at_backward(block, functools.partial(_warn, name))


sum_after_the_script(FIX)


def _note_sum(_: Any) -> None:
    FIX.repaired("summed the gradients that leave a block of experts")


def _warn(name: str, gradient: Any) -> None:
    FIX.warn(
        f"{name}: this plan is right only for inference, since backward leaves each rank with a part of the gradients. "
        "Unless the script sums them, train with transformers 5, or without tp_plan.",
        topic="backward",
    )
