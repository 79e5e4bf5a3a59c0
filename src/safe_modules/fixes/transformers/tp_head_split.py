from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.fixes._tensor_parallel import Sharded, after_transformers_4, after_transformers_5, align_attentions

ID = "transformers.tp-head-split"


def _align(sharded: Sharded) -> None:
    in_chunks = [a for a in sharded.attentions() if not any(split.by_unit for split in a.splits.values())]
    align_attentions(ID, sharded, in_chunks)


def _get_cache(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers 4 sizes a static cache by dividing the key heads by the ranks, so show it ones that divide."""
    if not getattr(model, "_tp_size", None):
        return original(model, *args, **kwargs)

    from safe_modules.nn._tp.alignment import alignment_of

    config = model.config.get_text_config(decoder=True)
    own_layers = (module for module in model.modules() if getattr(module, "config", None) is config)
    alignment = next(filter(None, map(alignment_of, own_layers)), None)
    if alignment is None or not hasattr(config, "num_key_value_heads"):
        return original(model, *args, **kwargs)
    kv_heads = config.num_key_value_heads
    config.num_key_value_heads = (len(alignment.heads.kv_heads) or 1) * model._tp_size
    try:
        return original(model, *args, **kwargs)
    finally:
        config.num_key_value_heads = kv_heads


def _gather_for_save(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Gathering unties tied weights. Tie them again, so that the saved file is the one that one process writes."""
    from safe_modules.nn._tp.alignment import alignment_of

    state_dict = original(model, *args, **kwargs)
    if any(map(alignment_of, model.modules())):
        gathered: dict[Any, Any] = {}
        for name, parameter in model.named_parameters(remove_duplicate=False):
            if name in state_dict:
                state_dict[name] = gathered.setdefault(parameter, state_dict[name])
    return state_dict


FIX = Fix(
    id=ID,
    symptom='A model loads with tp_plan="auto", then its first forward raises "shape \'[..., -1, 128]\' is invalid".',
    cause="Projections are cut into equal chunks, which pass through a head unless the ranks divide the key heads.",
    remedy="Leave the weights as they are, and exchange activations so that each rank computes whole heads.",
    affected="transformers 4.55.2 to 5.27.1, at least",
    links=(
        "https://github.com/huggingface/transformers/issues/48307",
        "https://github.com/vllm-project/vllm/issues/11797",
    ),
    hooks=(
        after_transformers_5(_align),
        after_transformers_4(_align),
        Hook("transformers.generation.utils", "GenerationMixin._get_cache", _get_cache, optional=True),
        Hook(
            "transformers.distributed.mixin",
            "DistributedMixin.gather_sharded_state_dict_for_save",
            _gather_for_save,
            optional=True,
        ),
    ),
    no_diff_because="The head plan and the exchange take several hundred lines.",
)
