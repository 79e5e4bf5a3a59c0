from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import listing
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.deepspeed import BF16, ENGINE, STAGE_1_AND_2, STAGE_3

FIX = Fix(
    id="deepspeed.unfrozen-parameter",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A parameter that is unfrozen after deepspeed.initialize is silently never trained.",
    cause="DeepSpeed builds its flat optimizer groups once, from the parameters that require a gradient at that time.",
    remedy="Warn, and name the parameter, when it holds a gradient at a step and no optimizer owns it.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=(
        "https://github.com/deepspeedai/DeepSpeed/issues/1767",
        "https://github.com/deepspeedai/DeepSpeed/issues/6771",
    ),
    relies_on=(
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "bit16_groups"),
        Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "fp16_groups"),
        Names(BF16, "BF16_Optimizer", "bf16_groups"),
        Names("deepspeed.runtime.base_optimizer", "", "DeepSpeedOptimizer"),
    ),
)

_frozen: Slot[weakref.WeakValueDictionary[str, Any]] = Slot("frozen")


@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    frozen = {name: p for name, p in engine.module.named_parameters() if not p.requires_grad}
    _frozen.set(engine, weakref.WeakValueDictionary(frozen))


@FIX.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _take_model_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    frozen: Any = _frozen.get(engine) or {}
    if thawed := [name for name, parameter in frozen.items() if parameter.grad is not None]:
        from safe_modules._deepspeed.ownership import owned_parameters

        owned = owned_parameters(engine)
        if orphans := [name for name in thawed if id(frozen.pop(name)) not in owned]:
            FIX.warn(
                f"{listing(orphans, 10)} had a gradient but will not be trained: DeepSpeed leaves out "
                "parameters that are frozen at initialize. Keep them trainable then, in a group with a learning rate "
                "of 0, or initialize again.",
                every_time=True,
            )
    return original(engine, *args, **kwargs)
