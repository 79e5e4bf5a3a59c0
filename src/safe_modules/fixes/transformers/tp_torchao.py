from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="transformers.tp-torchao",
    kinds=("refuses", "warns"),
    added_in="0.2.0",
    symptom=(
        'With tp_plan="auto", a model that torchao quantizes as it loads has other logits than in one process, and a '
        "checkpoint that torchao has quantized fails inside a tensor subclass."
    ),
    cause="Each rank quantizes its own chunk of a row, with its own scale. A saved scale is cut like its weight.",
    remedy="Say which layers are rounded differently, since that is no less accurate. Name the cause of the failure.",
    affected="transformers 5.27.1 with torchao 0.18.0",
    relies_on=(Names("transformers.modeling_utils", "LoadStateDictConfig", "hf_quantizer", new_in="5.27.1"),),
    only_where_targets_exist=True,
    no_diff_because="Sharding a quantized tensor takes new operators in torchao's subclasses.",
)


@FIX.wraps(
    "transformers.core_model_loading",
    "convert_and_load_state_dict_in_model",
    "model",
    "state_dict",
    "load_config",
    new_in="5.27.1",
)
def _load(
    original: Callable[..., Any], /, model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    quantizer = load_config.hf_quantizer
    if type(quantizer).__name__ != "TorchAoHfQuantizer" or (getattr(model, "tp_size", None) or 1) == 1:
        return original(model, state_dict, load_config, *args, **kwargs)
    from safe_modules.nn import HeadSplitError
    from safe_modules.nn._tp.scales import scaled_apart

    try:
        result = original(model, state_dict, load_config, *args, **kwargs)
    except RuntimeError as error:
        if not quantizer.pre_quantized or isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise
        raise FIX.refusal(
            "transformers cannot shard weights that torchao has already quantized. Load the unquantized checkpoint "
            f"with a quantization_config instead. It raised: {error}",
            HeadSplitError,
        ) from error
    if name := next(scaled_apart(model), None):
        FIX.warn(
            f"each rank has quantized its own chunk of {name} and of the layers like it, with a scale of its own, so "
            "the outputs depend on the number of ranks. Scales for groups that divide a chunk give one process's.",
            topic="scales",
        )
    return result
