from __future__ import annotations

from safe_modules.engine.fix import Fix
from safe_modules.fixes._tensor_parallel import (
    Sharded,
    transformers_4_shards,
)

FIX = Fix(
    id="transformers.tp-tied-embeddings",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="A model with tied embeddings and tp_plan=\"auto\" raises 'got mixed torch.Tensor and DTensor'.",
    cause="The output layer gets the hooks of a sharded layer, and then the embeddings' unsharded weight.",
    remedy="Leave a tied output layer unsharded.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    log_lines=("mm.default... got mixed torch.Tensor and DTensor",),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)


@FIX.on(transformers_4_shards)
def _keep_tied_head_whole(sharded: Sharded) -> None:
    head = sharded.model.get_output_embeddings()
    if head not in sharded.styles:
        return
    embeddings = sharded.model.get_input_embeddings()
    if head.weight is embeddings.weight and embeddings not in sharded.styles:
        # The model was built a moment ago, so the style's hooks are the only ones.
        head._forward_pre_hooks.clear()
        head._forward_hooks.clear()
        del head._hf_tp_plan
        FIX.repaired("kept the output layer whole on every rank, as are the embeddings that it is tied to")
