from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes.tp._sharding import Sharded, torch_shards

FIX = Fix(
    id="torch.parallelize-fused-layer",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="ColwiseParallel on a fused query/key/value or gate/up layer gives wrong outputs, with no error.",
    cause="Each rank gets consecutive rows, such as all queries and half the keys, which the model cuts in three.",
    remedy="Name the layer. Rows that were put in rank order by hand look the same, so nothing is changed.",
    links=("https://github.com/pytorch/pytorch/issues/140069", "https://github.com/pytorch/pytorch/pull/149701"),
)


@FIX.on(torch_shards)
def _warn(sharded: Sharded) -> None:
    from safe_modules.nn._tp.survey import fused_layers

    for name in fused_layers(sharded.model, sharded.splits()) if sharded.mesh.size() > 1 else ():
        FIX.warn(
            f"{name} looks like several projections in one layer, and ColwiseParallel gives each rank consecutive rows "
            "of it. Unless those rows are in order of rank or of head, the model will mix its parts up. Split it into "
            "one layer for each part, or give it ColwiseParallel(output_layouts=Replicate()).",
            topic=name.rpartition(".")[2],
        )
