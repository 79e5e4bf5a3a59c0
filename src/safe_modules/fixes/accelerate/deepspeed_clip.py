from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

FIX = Fix(
    id="accelerate.deepspeed-clip",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Under DeepSpeed, accelerator.clip_grad_norm_ silently does nothing.",
    cause="accelerator.backward has stepped already, with the gradient_clipping of DeepSpeed's config.",
    remedy="Warn if the call asks for other clipping than the config's.",
    affected="accelerate 1.7.0 to 1.16.0, at least",
    links=("https://github.com/huggingface/accelerate/issues/3807",),
    relies_on=(Names("accelerate.accelerator", "Accelerator", "deepspeed_engine_wrapped"),),
)


@FIX.wraps("accelerate.accelerator", "Accelerator.clip_grad_norm_", "self", "parameters", "max_norm", "norm_type")
def _clip_grad_norm(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    parameters: Any,
    max_norm: Any,
    norm_type: Any = 2,
    *args: Any,
    **kwargs: Any,
) -> Any:
    wrapped = accelerator.deepspeed_engine_wrapped if accelerator.distributed_type == "DEEPSPEED" else None
    if wrapped is not None and max_norm is not None and 0 < (wanted := float(max_norm)) < math.inf:
        limit = wrapped.engine.gradient_clipping()
        if not math.isclose(wanted, limit, rel_tol=1e-6) or float(norm_type) != 2:
            instead = f"clipped the 2-norm to {limit:g}" if limit else "not clipped"
            FIX.warn(
                f"accelerator.clip_grad_norm_ does nothing under DeepSpeed, which has stepped already and has "
                f"{instead}. Set gradient_clipping to {wanted:g} in DeepSpeed's config.",
                topic="ignored",
            )
    return original(accelerator, parameters, max_norm, norm_type, *args, **kwargs)
