from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime import signals
from safe_modules.engine.fix import BugReport, Fix, Names, arguments_of

FIX = Fix(
    id="deepspeed.config-keys",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A misspelled key in a DeepSpeed config, such as gradient_cliping, is silently ignored.",
    cause="Most sections are read key by key, and nothing looks at the keys that are left.",
    remedy="Warn once at initialize, with the nearest valid key. safe-modules check-config does so before the job.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/653",),
    relies_on=(Names("deepspeed.runtime.config", "DeepSpeedConfig", "_initialize_params"),),
    no_diff_because="Upstream would first need a schema for some twenty sections that have none.",
    bug_report=BugReport(
        title="A misspelled key in the config is silently ignored",
        proposal=(
            "Record which keys are read while the config is parsed, and warn about the rest at initialize, each with "
            "its nearest valid key. The sections that are pydantic models already refuse unknown keys."
        ),
    ),
)


@FIX.wraps("deepspeed", "initialize")
def _initialize(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    import pathlib

    from safe_modules._deepspeed import config_file
    from safe_modules._deepspeed.config_keys import unknown_keys

    unknown = []
    with signals.ignoring(Exception):  # Stock names what is wrong with the call or the file, and advice must not.
        call = arguments_of(original, *args, **kwargs)
        config = call.get("config") or call.get("config_params") or call["args"].deepspeed_config
        unknown = list(unknown_keys(config if isinstance(config, dict) else config_file.read(pathlib.Path(config))))
    try:
        return original(*args, **kwargs)
    finally:  # By now the ranks have met, and can leave the line to a few of them.
        if unknown:
            FIX.warn(f"{' '.join(map(str, unknown))} Correct the config: safe-modules check-config checks all of it.")
