"""Units that a forward leaves gathered, and whose shards the script then changes."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, READING_TENSORS, UNTRACED, at_steps
from safe_modules.fixes.fsdp import FSDP2_PARAMETER, FSDP2_UNIT

_FSDP1, _FLAT = "torch.distributed.fsdp._runtime_utils", "torch.distributed.fsdp._flat_param"
_FSDP2_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_FSDP2_MODULE = "torch.distributed.fsdp._fully_shard._fully_shard"
_SUMMONING = "torch.distributed.fsdp._unshard_param_utils"
_LOGIC = "safe_modules.fixes.fsdp._gathered"

FIX = Fix(
    id="torch.fsdp-stale-weights",
    kinds=("repairs", "warns"),
    added_in="0.3.0",
    changes_results=True,
    symptom="Under FSDP1 or FSDP2, a moving average or a teacher silently keeps the weights of its first forward.",
    cause="The root unit stays gathered for a backward that never comes, and later forwards reuse that copy.",
    remedy="Gather a unit again once its shards have changed.",
    links=("https://github.com/pytorch/pytorch/issues/117742", "https://github.com/pytorch/pytorch/issues/144289"),
    shared_lines=(
        "aten.lerp_... got mixed torch.Tensor and DTensor",
        "aten.add_... got mixed torch.Tensor and DTensor",
        "aten.copy_... got mixed torch.Tensor and DTensor",
    ),
    relies_on=(
        *RANKS,
        UNTRACED,
        *READING_TENSORS,
        Names("torch", "Tensor", "_version"),
        Names(_FLAT, "FlatParamHandle", "flat_param needs_unshard uses_sharded_strategy device"),
        Names(_FLAT, "FlatParamHandle", "_skipped_use_sharded_views _uses_param_mixed_precision _training_state"),
        Names(_FSDP1, "", "_unshard _reshard"),
        Names(_FLAT, "FlatParamHandle", "_free_unsharded_flat_param _sharding_strategy process_group is_sharded"),
        Names(_FLAT, "", "RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES"),
        Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle _is_root _all_handles _device_handle"),
        Names("torch.distributed.fsdp._common_utils", "", "_is_fsdp_flattened"),
        Names(FSDP2_UNIT, "FSDPParamGroup", "mesh_info _training_state _reshard_after_forward _use_post_forward_mesh"),
        Names(_FLAT, "FlatParameter", "_local_shard? _params?"),
        Names(FSDP2_UNIT, "FSDPParamGroup", "fsdp_params is_sharded _to_sharded _all_gather_result device"),
        Names(FSDP2_PARAMETER, "FSDPParam", "sharded_param unsharded_param _module_info"),
        Names(_FSDP2_MODULE, "FSDPModule", "_get_fsdp_state"),
        Names("torch.nn.modules.module", "Module", "_parameters?"),
        Names(_FSDP2_STATE, "FSDPState", "_fsdp_param_groups|_fsdp_param_group _state_ctx _is_root"),
        Names(_FSDP2_STATE, "FSDPStateContext", "all_states"),
    ),
)


@FIX.looks_at(_FSDP2_STATE, "FSDPState._root_pre_forward")
def _fsdp2_forward(original: Callable[..., Any], state: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    if state._is_root:
        FIX.attempt(_fsdp2_forward_begins, state._state_ctx.all_states)
    return result


_new_units: weakref.WeakSet[Any] = weakref.WeakSet()
"""FSDP2's, until their first forward or the next step."""


@FIX.precedes(FSDP2_UNIT, "FSDPParamGroup.__init__")
def _fsdp2_is_built(unit: Any, /, *_: Any, **__: Any) -> None:
    _new_units.add(unit)


def _units_of(state: Any) -> list[Any]:
    units = getattr(state, "_fsdp_param_groups", None) or [getattr(state, "_fsdp_param_group", None)]
    return [each for each in units if each is not None]


def _fsdp2_forward_begins(states: list[Any]) -> None:
    """The root looks at all its units, before any is prefetched."""
    from safe_modules.fixes.fsdp import _gathered, _unit_kinds

    units = [unit for each in states for unit in _units_of(each)]
    _new_units.difference_update(units if _new_units else ())
    kept = [unit for unit in units if not unit._reshard_after_forward or unit._use_post_forward_mesh]
    others = set(units).difference(kept)
    _gathered.before_forward(FIX, _unit_kinds.Fsdp2, kept, communicates=any(each.is_sharded for each in others))


@FIX.precedes(_FSDP2_MODULE, "FSDPModule.unshard")
def _fsdp2_is_unsharded(module: Any, /, *_: Any, **__: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        for unit in _units_of(module._get_fsdp_state()):
            gathered.reshard_before_use(FIX, unit)


@FIX.looks_at(FSDP2_UNIT, "FSDPParamGroup._to_unsharded")
def _fsdp2_is_gathered(original: Callable[..., Any], unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = original(unit, *args, **kwargs)
    if gathered := sys.modules.get(_LOGIC):
        FIX.attempt(gathered.note_gathering, unit)
    return result


@FIX.precedes(FSDP2_UNIT, "foreach_reduce", "fsdp_params", "unsharded_grads", "reduce_scatter_group")
def _fsdp2_reduces(fsdp_params: Any, unsharded_grads: Any, reduce_scatter_group: Any, *_: Any, **__: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.note_reduction(reduce_scatter_group)


@FIX.precedes(FSDP2_UNIT, "FSDPParamGroup._to_sharded")
def _fsdp2_is_resharded(unit: Any, /, *_: Any, **__: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.note_resharding(unit)


@FIX.looks_at(_FSDP1, "_root_pre_forward", "state")
def _fsdp1_forward(original: Callable[..., Any], /, state: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, *args, **kwargs)
    if state._is_root:
        FIX.attempt(_fsdp1_forward_begins, state)
    return result


def _fsdp1_forward_begins(root: Any) -> None:
    from safe_modules.fixes.fsdp import _gathered, _unit_kinds

    sharded = [each for each in root._all_handles if each.uses_sharded_strategy]
    resharding = sys.modules[_FLAT].RESHARD_AFTER_FORWARD_HANDLE_STRATEGIES
    kept = [each for each in sharded if each is root._handle or each._sharding_strategy not in resharding]
    _gathered.before_forward(FIX, _unit_kinds.Fsdp1, kept, communicates=len(kept) < len(sharded))


@FIX.precedes(_FSDP1, "_reduce_grad", "state", "handle")
def _fsdp1_reduces(state: Any, handle: Any, *_: Any, **__: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.note_reduction(handle.process_group)


@FIX.looks_at(_FSDP1, "_post_forward_reshard", "state", "handle")
def _fsdp1_forward_ends(original: Callable[..., Any], /, state: Any, handle: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(state, handle, *args, **kwargs)
    if gathered := sys.modules.get(_LOGIC):
        FIX.attempt(gathered.note_forward, handle)
    return result


@FIX.precedes(_SUMMONING, "_unshard_params", "module", "recurse")
def _fsdp1_summon_begins(module: Any, recurse: bool, *_: Any, **__: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.note_summon(getattr(module, "_handle", None), recurse)


@FIX.precedes(_SUMMONING, "_unshard_fsdp_state_params", "module", "state")
def _fsdp1_is_summoned(module: Any, state: Any, *_: Any, **__: Any) -> None:
    """The unit is left gathered, as it was, since a forward inside the block can spoil its shards.

    With mixed precision, FSDP1 gathers anew by itself.
    """
    gathered, handle = sys.modules.get(_LOGIC), state._handle
    if gathered and handle and not handle._uses_param_mixed_precision and gathered.reshard_before_use(FIX, handle):
        stream = state._device_handle.current_stream()
        sys.modules[_FSDP1]._unshard(state, handle, stream, stream)
        sys.modules[_FSDP1]._reshard(state, handle, False)
        gathered.note_up_to_date(handle, by_the_script=True)


@FIX.looks_at(_SUMMONING, "_writeback_to_local_shard", "handle")
def _fsdp1_writes_back(original: Callable[..., Any], /, handle: Any, *args: Any, **kwargs: Any) -> Any:
    result = original(handle, *args, **kwargs)
    if gathered := sys.modules.get(_LOGIC):
        FIX.attempt(gathered.note_up_to_date, handle, by_the_script=True)
    return result


@at_steps(FIX, "post")
def _has_stepped(optimizer: Any, *_: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.note_step(optimizer)
        if _new_units:
            gathered.note_idle_units([each for each in _new_units if hasattr(each, "fsdp_params")])
            _new_units.clear()
