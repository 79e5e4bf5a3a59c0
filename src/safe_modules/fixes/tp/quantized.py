"""Quantized weights whose chunks lack their own scales."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.tp._sharding import PLAIN_SINCE, Sharded, transformers_shards

SCALES = Fix(
    id="transformers.tp-block-scales",
    kinds=("refuses",),
    added_in="0.2.0",
    symptom='A block-quantized FP8 model gives wrong logits, or fails in its kernel, under tp_plan="auto".',
    cause="A weight and its scales are cut into chunks separately, so a rank gets another block's scale, or none.",
    remedy="Refuse at load, naming the weight and the rank counts that keep its blocks whole.",
    only_where_targets_exist=True,
)


@SCALES.on(transformers_shards(since="5"))
def _check(sharded: Sharded) -> None:
    from safe_modules.nn import HeadSplitError
    from safe_modules.nn._tp.scales import misplaced_scales

    if problem := next(misplaced_scales(sharded.model), None):
        raise SCALES.refusal(f"{problem}. Use one of those, or load it with dequantize=True.", HeadSplitError)


TORCHAO = Fix(
    id="transformers.tp-torchao",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        'With tp_plan="auto", a model that torchao quantizes as it loads has other logits than in one process, and a '
        "checkpoint that torchao has quantized fails inside a tensor subclass."
    ),
    cause="Each rank quantizes its own chunk of a row, with its own scale. A saved scale is cut like its weight.",
    remedy="Quantize the whole weight and keep this rank's chunk, or warn where that is not enough. Name the failure.",
    relies_on=(
        Names("transformers.modeling_utils", "LoadStateDictConfig", "hf_quantizer", new_in="5"),
        Names("transformers.integrations.torchao", "TorchAoQuantize", "convert _is_hf_initialized?", new_in="5"),
    ),
    only_where_targets_exist=True,
)


@TORCHAO.wraps(
    "transformers.core_model_loading",
    "convert_and_load_state_dict_in_model",
    "model",
    "state_dict",
    "load_config",
    new_in=PLAIN_SINCE,
    only_in_range=True,
)
def _load(
    original: Callable[..., Any], /, model: Any, state_dict: Any, load_config: Any, *args: Any, **kwargs: Any
) -> Any:
    quantizer = load_config.hf_quantizer
    mesh = getattr(model, "_device_mesh", None)  # Not `tp_size`, which 5.16 leaves unset.
    if type(quantizer).__name__ != "TorchAoHfQuantizer" or _ranks_of(mesh) == 1:
        return original(model, state_dict, load_config, *args, **kwargs)
    from safe_modules.nn import HeadSplitError
    from safe_modules.nn._tp.requantizing import planned_chunks

    planned, saved = planned_chunks(model), {} if quantizer.pre_quantized else dict(state_dict)
    try:
        result = original(model, state_dict, load_config, *args, **kwargs)
    except RuntimeError as error:
        if not quantizer.pre_quantized or isinstance(error, sys.modules["torch"].OutOfMemoryError):
            raise
        raise TORCHAO.refusal(
            "transformers cannot shard weights that torchao has already quantized. Load the unquantized checkpoint "
            f"with a quantization_config instead. It raised: {error}",
            HeadSplitError,
        ) from error
    _requantize(model, quantizer, planned, saved)
    return result


def _ranks_of(mesh: Any) -> int:
    if mesh is None:
        return 1
    return mesh["tp"].size() if "tp" in (mesh.mesh_dim_names or ()) else mesh.size()


def _requantize(model: Any, quantizer: Any, planned: dict[str, Any], saved: dict[str, Any]) -> None:
    from safe_modules.nn._tp.requantizing import is_scaled_apart, requantize, scales_its_input_apart

    def quantize(key: str, weight: Any) -> None:
        quantizer.get_quantize_ops().convert({key: weight}, model=model, full_layer_name=key, missing_keys=set())

    for name, chunk in planned.items():
        layer, key = model.get_submodule(name), f"{name}.weight"
        is_apart = is_scaled_apart(layer.weight, chunk)
        if is_apart and key in saved and requantize(layer, chunk, saved[key][...], functools.partial(quantize, key)):
            is_apart = False
            TORCHAO.repaired(
                "quantized each rank's chunk of a weight with the whole weight's scales, as one process does"
            )
        if is_apart or scales_its_input_apart(layer.weight, chunk):
            TORCHAO.warn(
                f"each rank quantizes its own chunk of {name}, or of its input, with a scale of its own, so outputs "
                "depend on the number of ranks. To avoid that, quantize only weights, in groups that divide a chunk.",
                topic="scales",
            )
