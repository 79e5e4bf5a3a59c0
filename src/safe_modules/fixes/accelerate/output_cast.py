from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import no_way_back
from safe_modules.engine.fix import BugReport, Fix, Names

FIX = Fix(
    id="accelerate.output-cast",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="A prepared model returns float32 inside your own torch.autocast region.",
    cause="accelerate upcasts every output to protect a loss computed outside autocast, even where autocast is on.",
    remedy="Keep a tensor's dtype when the caller's own region is on for that device and dtype.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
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
    no_diff_because=(
        "Telling the caller's region from accelerate's takes thread-local state. Upstream would want an option."
    ),
    bug_report=BugReport(
        title="A prepared model upcasts its outputs inside the caller's own autocast region",
        proposal=(
            "The upcast copies the logits, and makes a prepared model differ from the unprepared one. Add an option, "
            "in AutocastKwargs for one, that leaves outputs in the dtype of autocast. Doing so by default inside the "
            "caller's region takes more: telling that region from accelerate's own, also when activation "
            "checkpointing reopens it in backward."
        ),
    ),
)


@FIX.wraps("accelerate.utils.operations", "ConvertOutputsToFp32.__call__")
def _call(original: Callable[..., Any], cast: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import run_prepared_forward

    with no_way_back():  # It may run the model itself, whose errors are not ours.
        outputs, kept_half_precision = run_prepared_forward(cast, original, args, kwargs)
    if kept_half_precision:
        FIX.repaired(
            "a prepared model returned half precision inside your torch.autocast region, as an unprepared one does. "
            "Call .float() where you need float32."
        )
    return outputs


@FIX.wraps("accelerate.accelerator", "Accelerator.autocast")
def _accelerator_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.nn._output_cast import library_region

    return library_region(lambda: original(*args, **kwargs))


@FIX.wraps("transformers.trainer", "Trainer.autocast_smart_context_manager")
def _trainer_autocast(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import torch

    from safe_modules.nn._output_cast import library_region

    region = original(*args, **kwargs)
    return library_region(lambda: region) if isinstance(region, torch.autocast) else region


@FIX.wraps("torch.amp.autocast_mode", "autocast.__enter__", "self")
def _enter(original: Callable[..., Any], region: Any, /, *args: Any, **kwargs: Any) -> Any:
    entered = original(region, *args, **kwargs)
    if (logic := sys.modules.get("safe_modules.nn._output_cast")) is not None:  # Otherwise no region is a library's.
        logic.note_region(region)
    return entered
