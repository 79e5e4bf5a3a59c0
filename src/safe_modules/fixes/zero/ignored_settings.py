"""Settings that silently have no effect under DeepSpeed."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules.engine.fix import Fix, Names, arguments_of

KEYS = Fix(
    id="deepspeed.config-keys",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A misspelled key in a DeepSpeed config, such as gradient_cliping, is silently ignored.",
    cause="Most sections are read key by key, and nothing looks at the keys that are left.",
    remedy="Warn once at initialize, with the nearest valid key. safe-modules check-config does so before the job.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/653",),
    relies_on=(Names("deepspeed.runtime.config", "DeepSpeedConfig", "_initialize_params"),),
)


@KEYS.wraps("deepspeed", "initialize")
def _initialize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import pathlib

    from safe_modules.fixes.zero import _config_file
    from safe_modules.fixes.zero._config_schema import unknown_keys

    unknown = []
    with signals.ignoring(Exception):  # Stock names what is wrong with the call or the file, and advice must not.
        call = arguments_of(original, *args, **kwargs)
        config = call.get("config") or call.get("config_params") or call["args"].deepspeed_config
        unknown = list(unknown_keys(config if isinstance(config, dict) else _config_file.read(pathlib.Path(config))))
    try:
        return original(*args, **kwargs)
    finally:  # By now the ranks have met, and can leave the line to a few of them.
        if unknown:
            KEYS.warn(f"{' '.join(map(str, unknown))} Correct the config: safe-modules check-config checks all of it.")


CLIP = Fix(
    id="accelerate.deepspeed-clip",
    kinds=("warns",),
    added_in="0.2.0",
    symptom="Under DeepSpeed, accelerator.clip_grad_norm_ silently does nothing.",
    cause="accelerator.backward has stepped already, with the gradient_clipping of DeepSpeed's config.",
    remedy="Warn if the call asks for other clipping than the config's.",
    links=("https://github.com/huggingface/accelerate/issues/3807",),
    relies_on=(Names("accelerate.accelerator", "Accelerator", "deepspeed_engine_wrapped?"),),
)


@CLIP.wraps("accelerate.accelerator", "Accelerator.clip_grad_norm_", "self", "parameters", "max_norm", "norm_type")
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
            CLIP.warn(
                f"accelerator.clip_grad_norm_ does nothing under DeepSpeed, which has stepped already and has "
                f"{instead}. Set gradient_clipping to {wanted:g} in DeepSpeed's config.",
                topic="ignored",
            )
    return original(accelerator, parameters, max_norm, norm_type, *args, **kwargs)
