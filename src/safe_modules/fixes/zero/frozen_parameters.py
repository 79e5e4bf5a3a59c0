"""ZeRO builds its groups once, and leaves out the parameters that are frozen then."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, listing
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import BF16, ENGINE, STAGE_1_AND_2, STAGE_3

UNFROZEN = Fix(
    id="deepspeed.unfrozen-parameter",
    kinds=("warns",),
    added_in="0.1.0",
    symptom="A parameter that is unfrozen after deepspeed.initialize is silently never trained.",
    cause="DeepSpeed builds its flat optimizer groups once, from the parameters that require a gradient at that time.",
    remedy="Warn, and name the parameter, when it holds a gradient at a step and no optimizer owns it.",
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


@UNFROZEN.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _init(original: Callable[..., None], engine: Any, /, *args: Any, **kwargs: Any) -> None:
    original(engine, *args, **kwargs)
    frozen = {name: p for name, p in engine.module.named_parameters() if not p.requires_grad}
    _frozen.set(engine, weakref.WeakValueDictionary(frozen))


@UNFROZEN.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _warn_of_orphans(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    frozen: Any = _frozen.get(engine) or {}
    if thawed := [name for name, parameter in frozen.items() if parameter.grad is not None]:
        from safe_modules.fixes.zero._ownership import owned_parameters

        owned = owned_parameters(engine)
        if orphans := [name for name in thawed if id(frozen.pop(name)) not in owned]:
            UNFROZEN.warn(
                f"{listing(orphans, 10)} had a gradient but will not be trained: DeepSpeed leaves out "
                "parameters that are frozen at initialize. Keep them trainable then, in a group with a learning rate "
                "of 0, or initialize again.",
                every_time=True,
            )
    return original(engine, *args, **kwargs)


_SCHEDULERS = "torch.optim.lr_scheduler"

EMPTY_GROUP = Fix(
    id="deepspeed.empty-group-schedule",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom=(
        'With an empty optimizer group, as LoRA leaves, the scheduler raises "zip() argument 2 is longer than '
        "argument 1\", or silently gives a group its neighbour's rate."
    ),
    cause="deepspeed.initialize drops the empty group, and the scheduler keeps its entry in each of its lists.",
    remedy="Drop the same entries from those lists when the scheduler next steps.",
    links=(
        "https://github.com/OpenRLHF/OpenRLHF/issues/1225",
        "https://github.com/hiyouga/LlamaFactory/issues/10144",
        "https://github.com/deepspeedai/DeepSpeedExamples/issues/756",
    ),
    log_lines=("lr_scheduler.py\nValueError: zip() argument 2 is longer than argument 1 && deepspeed",),
    shared_lines=("ValueError: zip() argument 2 is longer than argument 1 && lr_scheduler.py",),
    relies_on=(
        Names(_SCHEDULERS, "LRScheduler", "base_lrs _last_lr"),
        Names(_SCHEDULERS, "SequentialLR", "_schedulers"),
    ),
)

# What the schedulers of torch and DeepSpeed keep for each group.
_LISTS = """
    base_lrs _last_lr lr_lambdas max_lrs min_lrs base_momentums max_momentums delta_lrs org_lrs min_lr min_moms max_moms
"""

_is_kept: Slot[list[bool]] = Slot("is_kept")
"""For an optimizer that has lost groups: one entry for each that it had."""


@EMPTY_GROUP.wraps(ENGINE, "DeepSpeedEngine._configure_optimizer", "self", "client_optimizer")
def _configure(original: Callable[..., Any], engine: Any, /, client_optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    before = list(getattr(client_optimizer, "param_groups", ()))
    result = original(engine, client_optimizer, *args, **kwargs)
    if len(after := getattr(client_optimizer, "param_groups", ())) < len(before):
        _is_kept.set(client_optimizer, [any(group is kept for kept in after) for group in before])
    return result


@EMPTY_GROUP.wraps(ENGINE, "DeepSpeedEngine._take_model_step")
def _take_model_step(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    _drop_entries(engine.lr_scheduler)
    return original(engine, *args, **kwargs)


@EMPTY_GROUP.wraps(_SCHEDULERS, "CosineAnnealingWarmRestarts.step")
@EMPTY_GROUP.wraps(_SCHEDULERS, "ReduceLROnPlateau.step")
@EMPTY_GROUP.wraps(_SCHEDULERS, "SequentialLR.step")
@EMPTY_GROUP.wraps(_SCHEDULERS, "LRScheduler.step")
def _step(original: Callable[..., Any], scheduler: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Not at `initialize`: the engine may never see the scheduler, and the script may mend the lists itself."""
    if not is_being_traced():
        _drop_entries(scheduler)
    return original(scheduler, *args, **kwargs)


@EMPTY_GROUP.wraps(_SCHEDULERS, "MultiplicativeLR.load_state_dict", "self", "state_dict")
@EMPTY_GROUP.wraps(_SCHEDULERS, "LambdaLR.load_state_dict", "self", "state_dict")
def _load(original: Callable[..., Any], scheduler: Any, /, state_dict: Any, *args: Any, **kwargs: Any) -> Any:
    """These two keep their own list of functions, and load each one's state by its position."""
    if len(state_dict.get("lr_lambdas", ())) < len(scheduler.lr_lambdas):
        _drop_entries(scheduler)
    return original(scheduler, state_dict, *args, **kwargs)


def _drop_entries(scheduler: Any) -> None:
    optimizer: Any = getattr(scheduler, "optimizer", None)
    if (is_kept := _is_kept.get(optimizer)) is None or len(optimizer.param_groups) != sum(is_kept):
        return
    for child in getattr(scheduler, "_schedulers", ()):
        _drop_entries(child)
    lists = {
        name: each for name, each in vars(scheduler).items() if isinstance(each, list) and len(each) == len(is_kept)
    }
    if not (known := lists.keys() & _LISTS.split()):
        return
    vars(scheduler).update({name: list(itertools.compress(lists[name], is_kept)) for name in known})
    EMPTY_GROUP.repaired("dropped the scheduler's entries for an empty optimizer group, which DeepSpeed has dropped")
    if not type(scheduler).__module__.startswith(("torch.", "deepspeed.")) and (others := sorted(lists.keys() - known)):
        EMPTY_GROUP.warn(
            f"DeepSpeed has dropped an empty optimizer group. If {type(scheduler).__name__} has an entry for each "
            f"group in {listing(others)}, they no longer match. Leave empty groups out of the optimizer."
        )
