from __future__ import annotations

import sys
import types
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

_MODULE = "accelerate.accelerator"

FIX = Fix(
    id="accelerate.pickled-autocast",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="A model that was prepared for mixed precision and then pickled runs in float32, even if prepared again.",
    cause="Its wrapped forward is a bound method, which is pickled by name, while its mark as prepared survives.",
    remedy="When such a copy is prepared, wrap its forward again.",
    affected="accelerate 1.16.0; not 1.7.0",
    relies_on=(Names(_MODULE, "Accelerator", "_original_forward _is_accelerate_prepared"),),
)


@FIX.probe
def _passes_over_a_prepared_model() -> bool:
    """A release that does not look for the mark wraps the forward of every model that it is given."""
    import inspect

    prepare_model = inspect.unwrap(sys.modules[_MODULE].Accelerator.prepare_model)
    return "_is_accelerate_prepared" in prepare_model.__code__.co_consts


@FIX.wraps(_MODULE, "Accelerator.prepare_model", "self", "model")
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
        FIX.repaired("gave a prepared model back the autocast that it lost when it was pickled")
    return prepared


def _has_lost_its_wrapper(module: Any) -> bool:
    """Unpickling binds the class's method twice. A script that put the original back has one object in both places."""
    forward, unwrapped = vars(module).get("forward"), vars(module).get("_original_forward")
    return isinstance(forward, types.MethodType) and forward == unwrapped and forward is not unwrapped
