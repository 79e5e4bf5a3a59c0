from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import Sharded, transformers_5_shards

FIX = Fix(
    id="transformers.tp-block-scales",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom='A block-quantized FP8 model gives wrong logits, or fails in its kernel, under tp_plan="auto".',
    cause="A weight and its scales are cut into chunks separately, so a rank gets another block's scale, or none.",
    remedy="Refuse at load, naming the weight and the rank counts that keep its blocks whole.",
    affected="transformers 5.27.1, at least",
    only_where_targets_exist=True,
)


@FIX.on(transformers_5_shards)
def _check(sharded: Sharded) -> None:
    from safe_modules.nn import HeadSplitError
    from safe_modules.nn._tp.scales import misplaced_scales

    if problem := next(misplaced_scales(sharded.model), None):
        raise FIX.refusal(f"{problem}. Use one of those, or load it with dequantize=True.", HeadSplitError)
