"""A split of attention's projections that cuts through a head, or parts a query from its keys and values."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.tp._sharding import (
    UNITS_SINCE,
    WRAPPED_SINCE,
    Sharded,
    align_attentions,
    torch_shards,
    transformers_shards,
)

TORCH_HEADS = Fix(
    id="torch.parallelize-heads",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom="After parallelize_module, attention raises \"shape '[..., -1, 128]' is invalid\".",
    cause="ColwiseParallel cuts equal chunks, which pass through a head unless the ranks divide the key heads.",
    remedy="Leave the weights as they are, and exchange activations so that each rank computes whole heads.",
    links=("https://github.com/pytorch/torchtitan/issues/932",),
    log_lines=(
        "shape '[..., -1, ...]' is invalid for input of size && parallelize_module",
        "shape '[..., -1, ...]' is invalid for input of size && ColwiseParallel && !tp_plan",
    ),
    shared_lines=("shape '[..., -1, ...]' is invalid for input of size",),
)

_refusals: Slot[Any] = Slot("refusal")


@TORCH_HEADS.on(torch_shards)
def _align_torchs(sharded: Sharded) -> None:
    from safe_modules.nn import HeadSplitError

    # A layer with no row-wise projection may get one from a later call.
    complete = [a for a in sharded.attentions() if any(split.side == "input" for split in a.splits.values())]
    for attention in complete:
        if refusal := _refusals.pop(attention.module):
            refusal.remove()
    try:
        align_attentions(TORCH_HEADS, sharded, complete)
    except HeadSplitError as error:
        if not (sharded.may_be_unfinished and any(a.lacks_keys_or_values() for a in complete)):
            raise
        _refusals.set(sharded.model, sharded.model.register_forward_pre_hook(functools.partial(_refuse, error)))


def _refuse(error: Exception, *_: object) -> None:
    raise error


HEAD_SPLIT = Fix(
    id="transformers.tp-head-split",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    symptom='A model loads with tp_plan="auto", then its first forward raises "shape \'[..., -1, 128]\' is invalid".',
    cause="Projections are cut into equal chunks, which pass through a head unless the ranks divide the key heads.",
    remedy="Leave the weights as they are, and exchange activations so that each rank computes whole heads.",
    links=(
        "https://github.com/huggingface/transformers/issues/48307",
        "https://github.com/vllm-project/vllm/issues/11797",
    ),
    log_lines=("shape '[..., -1, ...]' is invalid for input of size && tp_plan",),
    shared_lines=("shape '[..., -1, ...]' is invalid for input of size",),
    relies_on=(Names("transformers.core_model_loading", "", "Chunk", new_in="5"),),
)


@HEAD_SPLIT.on(transformers_shards())
def _align_transformers(sharded: Sharded) -> None:
    in_chunks = [a for a in sharded.attentions() if not any(split.by_unit for split in a.splits.values())]
    align_attentions(HEAD_SPLIT, sharded, in_chunks)


@HEAD_SPLIT.wraps("transformers.generation.utils", "GenerationMixin._get_cache", gone_in="4.56", only_in_range=True)
def _get_cache(original: Callable[..., Any], model: Any, /, *args: Any, **kwargs: Any) -> Any:
    """transformers 4.55 sizes a static cache by dividing the key heads by the ranks it knows of, so show it ours."""
    if "safe_modules.nn._tp.splits" not in sys.modules:  # Nothing has been sharded.
        return original(model, *args, **kwargs)

    from safe_modules.nn._tp.alignment import local_kv_heads

    config = model.config.get_text_config(decoder=True)
    own_layers = (module for module in model.modules() if getattr(module, "config", config) is config)
    local_heads = next(filter(None, map(local_kv_heads, own_layers)), None)
    if local_heads is None or not hasattr(config, "num_key_value_heads"):
        return original(model, *args, **kwargs)
    kv_heads = config.num_key_value_heads
    config.num_key_value_heads = local_heads * (getattr(model, "_tp_size", None) or 1)
    try:
        return original(model, *args, **kwargs)
    finally:
        config.num_key_value_heads = kv_heads


@HEAD_SPLIT.wraps(
    "transformers.core_model_loading", "WeightConverter.convert", "self", "layer_name", "model", new_in="5"
)
def _convert(
    original: Callable[..., Any], converter: Any, /, layer_name: str, model: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """transformers 5 slices a fused weight for this rank before it splits it, which mixes up its parts."""
    if model is not None and [type(operation).__name__ for operation in converter.operations] == ["Chunk"]:
        from safe_modules.nn import HeadSplitError
        from safe_modules.nn._tp.splits import cuts_of

        weight: Any = dict(model.named_parameters()).get(layer_name)
        layer = None if weight is None else model.get_submodule(layer_name.rpartition(".")[0])
        for cut in cuts_of(model, layer, weight) if layer is not None else ():
            if cut.ranks > 1 and cut.parts == 1 and (cut.dim - converter.operations[0].dim) % weight.dim() == 0:
                raise HeadSplitError(
                    f"{layer_name}: the checkpoint fuses it with other weights, which sharding mixes up"
                )
    return original(converter, layer_name, model, *args, **kwargs)


@HEAD_SPLIT.wraps("transformers.pytorch_utils", "id_tensor_storage", "tensor")
def _storage_id(original: Callable[..., Any], /, tensor: Any, *args: Any, **kwargs: Any) -> Any:
    """Empty chunks all lie at address 0, so saving would take them for tied weights."""
    if hasattr(tensor, "device_mesh") and tensor.numel() and not tensor.to_local().numel():
        return tensor.device, id(tensor), tensor.nbytes
    return original(tensor, *args, **kwargs)


@HEAD_SPLIT.wraps(
    "transformers.distributed.mixin",
    "DistributedMixin.gather_sharded_state_dict_for_save",
    new_in=WRAPPED_SINCE,
    only_in_range=True,
)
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


UNIT_HEADS = Fix(
    id="transformers.tp-unit-heads",
    kinds=("repairs", "refuses"),
    added_in="0.1.0",
    changes_results=True,
    symptom="The unit_colwise style gives wrong logits, with no error, for splits such as 6 and 3 heads on 2 ranks.",
    cause="Query and key heads are split separately, and attention then pairs a rank's queries with the wrong keys.",
    remedy="Pick, from the key heads that a rank holds, those that belong to its queries.",
    only_where_targets_exist=True,
)


@UNIT_HEADS.on(transformers_shards(since=UNITS_SINCE))
def _align_units(sharded: Sharded) -> None:
    in_units = [a for a in sharded.attentions() if any(split.by_unit for split in a.splits.values())]
    align_attentions(UNIT_HEADS, sharded, in_units)
