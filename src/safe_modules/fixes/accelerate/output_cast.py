from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire

ID = "accelerate.output-cast"


def _call(original: Callable[..., Any], cast: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import run_prepared_forward

    outputs, kept_half_precision = run_prepared_forward(cast, original, args, kwargs)
    if kept_half_precision:
        fire(
            ID, "a prepared model returned half precision inside your torch.autocast region, as an unprepared one does"
        )
    return outputs


def _accelerator_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import library_region

    return library_region(lambda: original(*args, **kwargs))


def _trainer_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import torch

    from safe_modules.nn._output_cast import library_region

    region = original(*args, **kwargs)
    return library_region(lambda: region) if isinstance(region, torch.autocast) else region


FIX = Fix(
    id=ID,
    symptom="A prepared model returns float32 inside your own torch.autocast region.",
    cause="accelerate upcasts every output to protect a loss computed outside autocast, even where autocast is on.",
    remedy="Keep a tensor's dtype when the caller's own region is on for that device and dtype.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=(
        "https://github.com/huggingface/accelerate/issues/3620",
        "https://github.com/huggingface/accelerate/issues/101",
    ),
    hooks=(
        Hook("accelerate.utils.operations", "ConvertOutputsToFp32.__call__", _call),
        Hook("accelerate.accelerator", "Accelerator.autocast", _accelerator_autocast),
        Hook("transformers.trainer", "Trainer.autocast_smart_context_manager", _trainer_autocast, optional=True),
    ),
)
