"""A ZeRO-3 resume from a universal checkpoint."""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes.zero import STAGE_3

_LOAD = "load_hp_checkpoint_state_from_checkpoint_dir_stage3"

FIX = Fix(
    id="deepspeed.zero-universal-groups",
    kinds=("repairs", "warns"),
    added_in="0.3.0",
    changes_results=True,
    symptom="After a ZeRO-3 resume from a universal checkpoint, every optimizer group has the first's rate and decay.",
    cause="The load copies the first saved group over all, and gives them one step counter, which each then advances.",
    remedy="Give each group its own saved settings, and each part of the state a counter of its own.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/6691",),
    relies_on=(Names(STAGE_3, "DeepSpeedZeroOptimizer_Stage3", "_load_global_state_stage3 optimizer"),),
)


@FIX.wraps(STAGE_3, f"DeepSpeedZeroOptimizer_Stage3.{_LOAD}")
def _load(original: Callable[..., Any], zero: Any, /, *args: Any, **kwargs: Any) -> Any:
    saved: list[dict[str, Any]] = []
    load_global_state = zero._load_global_state_stage3

    def note_groups(state: dict[str, Any], *more: Any, **options: Any) -> Any:
        """The file also holds a rank's whole state, so it is not read a second time."""
        saved.extend(map(_settings, state["optimizer_state_dict"]["param_groups"]))
        return load_global_state(state, *more, **options)

    groups = zero.optimizer.param_groups
    own = list(map(_settings, groups))
    with shadowed(zero, "_load_global_state_stage3", note_groups):
        result = original(zero, *args, **kwargs)
    has_changed = _separate_counters(zero.optimizer) | _separate_counters(getattr(zero, "backup_optimizer", None))
    if len(saved) == len(groups):
        for group, before, settings in zip(groups, own, saved, strict=True):
            has_changed |= any(repr(group.get(key)) != repr(value) for key, value in settings.items())
            for key in saved[0].keys() - settings.keys():  # Such as a name that only the first group has.
                group.update({key: before[key]}) if key in before else group.pop(key, None)
            group.update(settings)
    elif len(groups) > 1 or len(saved) > 1:
        FIX.warn(
            f"this universal checkpoint has {len(saved)} optimizer groups, and the job {len(groups)}, so each of the "
            "job's now has the first saved group's rate and decay. Build the groups as the saving job did."
        )
    if has_changed:
        FIX.repaired("gave each optimizer group its own settings and step count from the universal checkpoint")
    return result


def _settings(group: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in group.items() if key != "params"}


def _separate_counters(optimizer: Any) -> bool:
    """torch's optimizers count in a tensor, in place."""
    states = [each for each in getattr(optimizer, "state", {}).values() if hasattr(each.get("step"), "data_ptr")]
    if len({each["step"].data_ptr() for each in states}) == len(states):
        return False
    for each in states:
        each["step"] = copy.deepcopy(each["step"])
    return True


@FIX.probe
def _shares_one_counter() -> bool:
    """Earlier releases cannot convert a checkpoint that has several groups, and later ones match the groups."""
    import inspect

    load = inspect.unwrap(getattr(sys.modules[STAGE_3].DeepSpeedZeroOptimizer_Stage3, _LOAD))
    return "state_step" in load.__code__.co_varnames
