from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    Sharded,
    align_attentions,
    transformers_5_shards,
)

FIX = Fix(
    id="transformers.tp-unit-heads",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="The unit_colwise style gives wrong logits, with no error, for splits such as 6 and 3 heads on 2 ranks.",
    cause="Query and key heads are split separately, and attention then pairs a rank's queries with the wrong keys.",
    remedy="Pick, from the key heads that a rank holds, those that belong to its queries.",
    affected="transformers 5.27.1, at least",
    only_where_targets_exist=True,
)


@FIX.on(transformers_5_shards)
def _align(sharded: Sharded) -> None:
    in_units = [a for a in sharded.attentions() if any(split.by_unit for split in a.splits.values())]
    align_attentions(FIX, sharded, in_units)
