from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix
from safe_modules.engine.interventions import fire
from safe_modules.fixes._tensor_parallel import around_transformers_4

ID = "transformers.tp-tied-embeddings"


def _distribute_model(original: Callable[..., Any], /, model: Any, *args: Any, **kwargs: Any) -> Any:
    model = original(model, *args, **kwargs)
    head = model.get_output_embeddings()
    if "_hf_tp_plan" not in getattr(head, "__dict__", ()):
        return model
    embeddings = model.get_input_embeddings()
    if head.weight is embeddings.weight and not hasattr(embeddings, "_hf_tp_plan"):
        # The model was built a moment ago, so the style's hooks are the only ones.
        head._forward_pre_hooks.clear()
        head._forward_hooks.clear()
        del head._hf_tp_plan
        fire(ID, "kept the output layer whole on every rank, as are the embeddings that it is tied to")
    return model


FIX = Fix(
    id=ID,
    symptom="A model with tied embeddings and tp_plan=\"auto\" raises 'got mixed torch.Tensor and DTensor'.",
    cause="The output layer gets the hooks of a sharded layer, and then the embeddings' unsharded weight.",
    remedy="Leave a tied output layer unsharded.",
    affected="transformers 4.55.2, at least; not 5.27.1",
    links=(),
    log_lines=("mm.default... got mixed torch.Tensor and DTensor",),
    hooks=(around_transformers_4(_distribute_model),),
    only_where_targets_exist=True,
    no_diff_because="transformers 5 has replaced this code.",
)
