"""accelerate's activation checkpointing under FSDP2."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

_UTILS = "accelerate.utils.fsdp_utils"
_WRAPPER = "torch.distributed.algorithms._checkpoint.checkpoint_wrapper"

FIX = Fix(
    id="accelerate.fsdp2-checkpoint-rng",
    kinds=("repairs",),
    added_in="0.3.0",
    changes_results=True,
    symptom="With FSDP2's activation_checkpointing and dropout, even LoRA's, the gradient is silently wrong.",
    cause="Each layer is wrapped with preserve_rng_state=False, so backward recomputes it with other masks.",
    remedy="Preserve the random state in those wrappers.",
    links=("https://github.com/allenai/OLMo-core/issues/828",),
    relies_on=(Names(_WRAPPER, "CheckpointWrapper", "checkpoint_fn?"),),
    only_where_targets_exist=True,
)


@FIX.wraps(_UTILS, "fsdp2_apply_ac", "accelerator", "model", new_in="1.8")
def _apply_checkpointing(
    original: Callable[..., Any], /, accelerator: Any, model: Any, *args: Any, **kwargs: Any
) -> Any:
    the_scripts = set(model.modules())
    result = original(accelerator, model, *args, **kwargs)
    for wrapper in model.modules():
        function = vars(wrapper).get("checkpoint_fn")
        is_new = wrapper not in the_scripts and isinstance(function, functools.partial)
        if is_new and function is not None and function.keywords.get("preserve_rng_state") is False:
            wrapper.checkpoint_fn = functools.partial(function, preserve_rng_state=True)
            if any(map(_has_dropout, wrapper.modules())):
                FIX.repaired("made activation checkpointing recompute each layer with the dropout of its forward")
    return result


def _has_dropout(module: Any) -> bool:
    """Only for the log. Attention often keeps its rate as a plain number."""
    rates = (value for name, value in vars(module).items() if "drop" in f"{type(module).__name__} {name}".lower())
    return any(isinstance(rate, float) and 0 < rate < 1 for rate in rates)


@FIX.probe
def _forgets_the_state() -> bool:
    import inspect

    code = inspect.unwrap(sys.modules[_UTILS].fsdp2_apply_ac).__code__
    return any(isinstance(names, tuple) and "preserve_rng_state" in names for names in code.co_consts)
