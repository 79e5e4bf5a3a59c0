"""The autocast and the cast to float32 that accelerate puts around a prepared model's forward."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import Fix, Names

CAST = Fix(
    id="accelerate.output-cast",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="A prepared model returns float32 inside your own torch.autocast region.",
    cause="accelerate upcasts every output to protect a loss computed outside autocast, even where autocast is on.",
    remedy="Keep a tensor's dtype when the caller's own region is on for that device and dtype.",
    links=(
        "https://github.com/huggingface/accelerate/issues/3620",
        "https://github.com/huggingface/accelerate/issues/101",
    ),
    relies_on=(
        Names("accelerate.utils.operations", "ConvertOutputsToFp32", "model_forward"),
        Names("torch", "_C", "_is_any_autocast_enabled _current_graph_task_id _is_fwd_grad_enabled"),
        Names("torch", "_C", "_current_autograd_node"),
        Names("torch", "autograd", "_get_sequence_nr"),
        Names("torch.amp.autocast_mode", "autocast", "device"),
    ),
)


@CAST.wraps("accelerate.utils.operations", "ConvertOutputsToFp32.__call__")
def _call(original: Callable[..., Any], cast: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import run_prepared_forward

    with no_way_back():  # It may run the model itself, whose errors are not ours.
        outputs, kept_half_precision = run_prepared_forward(cast, original, args, kwargs)
    if kept_half_precision:
        CAST.repaired(
            "a prepared model returned half precision inside your torch.autocast region, as an unprepared one does. "
            "Call .float() where you need float32."
        )
    return outputs


@CAST.wraps("accelerate.accelerator", "Accelerator.autocast")
def _accelerator_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import library_region

    return library_region(lambda: original(*args, **kwargs))


@CAST.wraps("transformers.trainer", "Trainer.autocast_smart_context_manager")
def _trainer_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import torch

    from safe_modules.nn._output_cast import library_region

    region = original(*args, **kwargs)
    return library_region(lambda: region) if isinstance(region, torch.autocast) else region


@CAST.wraps("torch.amp.autocast_mode", "autocast.__enter__", "self")
def _enter(original: Callable[..., Any], region: Any, /, *args: Any, **kwargs: Any) -> Any:
    entered = original(region, *args, **kwargs)
    if (logic := sys.modules.get("safe_modules.nn._output_cast")) is not None:  # Otherwise no region is a library's.
        logic.note_region(region)
    return entered


_MODULE = "accelerate.accelerator"

PICKLED = Fix(
    id="accelerate.pickled-autocast",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="A model that was prepared for mixed precision and then pickled runs in float32, even if prepared again.",
    cause="Its wrapped forward is a bound method, which is pickled by name, while its mark as prepared survives.",
    remedy="When such a copy is prepared, wrap its forward again.",
    relies_on=(Names(_MODULE, "Accelerator", "_original_forward? _is_accelerate_prepared?"),),
)


@PICKLED.probe
def _passes_over_a_prepared_model() -> bool:
    """A release that does not look for the mark wraps the forward of every model that it is given."""
    import inspect

    prepare_model = inspect.unwrap(sys.modules[_MODULE].Accelerator.prepare_model)
    return "_is_accelerate_prepared" in prepare_model.__code__.co_consts


@PICKLED.wraps(_MODULE, "Accelerator.prepare_model", "self", "model")
def _prepare_model(original: Callable[..., Any], accelerator: Any, /, model: Any, *args: Any, **kwargs: Any) -> Any:
    prepared = original(accelerator, model, *args, **kwargs)
    if prepared is not model or not accelerator.native_amp:
        return prepared
    # Only the outermost: a backbone that was once prepared by itself runs inside its new owner's region.
    module = next((each for each in model.modules() if "_original_forward" in vars(each)), model)
    if _has_lost_its_wrapper(module):
        from accelerate.utils import convert_outputs_to_fp32, get_mixed_precision_context_manager

        region = get_mixed_precision_context_manager(True, accelerator.autocast_handler)
        module.forward = types.MethodType(convert_outputs_to_fp32(region(module.forward.__func__)), module)
        PICKLED.repaired("gave a prepared model back the autocast that it lost when it was pickled")
    return prepared


def _has_lost_its_wrapper(module: Any) -> bool:
    """Unpickling binds the class's method twice. A script that put the original back has one object in both places."""
    forward, unwrapped = vars(module).get("forward"), vars(module).get("_original_forward")
    return isinstance(forward, types.MethodType) and forward == unwrapped and forward is not unwrapped
