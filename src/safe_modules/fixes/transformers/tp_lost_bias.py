from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    Sharded,
    transformers_4_shards,
)

FIX = Fix(
    id="transformers.tp-lost-bias",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom='After one forward with tp_plan="auto", the biases of row-wise layers are missing from saved models.',
    cause="The row-wise style takes the bias off its module, to add it after the all-reduce, and never puts it back.",
    remedy="Hide the bias from the style during the forward, and add it after the all-reduce ourselves.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)


@FIX.on(transformers_4_shards)
def _keep_biases(sharded: Sharded) -> None:
    from safe_modules.nn._tp.rowwise import keep_bias

    for module, style in sharded.styles.items():
        is_rowwise = type(style).__name__ == "RowwiseParallel" and style.use_dtensor
        if is_rowwise and module._parameters.get("bias") is not None:
            keep_bias(module)
            FIX.repaired("kept the biases of row-wise layers among the model's parameters")
