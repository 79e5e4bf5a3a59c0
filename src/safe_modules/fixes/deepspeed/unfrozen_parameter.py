from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import tally, warn
from safe_modules.fixes.deepspeed import ENGINE

ID = "deepspeed.unfrozen-parameter"
_FROZEN = "_safe_modules_frozen"


def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    vars(engine)[_FROZEN] = {name: p for name, p in engine.module.named_parameters() if not p.requires_grad}


def _take_model_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    frozen = vars(engine).get(_FROZEN, {})
    if thawed := [name for name, parameter in frozen.items() if parameter.grad is not None]:
        from safe_modules._deepspeed.ownership import owned_parameters

        owned = owned_parameters(engine)
        if orphans := [name for name in thawed if id(frozen.pop(name)) not in owned]:
            more = f" and {len(orphans) - 10} more" if len(orphans) > 10 else ""
            tally(ID, 1)
            warn(
                f"[{ID}] {', '.join(orphans[:10])}{more} had a gradient but will not be trained: DeepSpeed leaves out "
                "parameters that are frozen at initialize. Keep them trainable then, in a group with a learning rate "
                "of 0, or initialize again."
            )
    return original(engine, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom="A parameter that is unfrozen after deepspeed.initialize is silently never trained.",
    cause="DeepSpeed builds its flat optimizer groups once, from the parameters that require a gradient at that time.",
    remedy="Warn, and name the parameter, when it holds a gradient at a step and no optimizer owns it.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/6771",),
    hooks=(
        Hook(ENGINE, "DeepSpeedEngine.__init__", _init),
        Hook(ENGINE, "DeepSpeedEngine._take_model_step", _take_model_step),
    ),
)
