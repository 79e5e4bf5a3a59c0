"""Units that a forward leaves gathered, and whose shards the script then changes."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import READING_TENSORS, UNTRACED, at_steps
from safe_modules.fixes.fsdp import FSDP2_PARAMETER, FSDP2_UNIT

_FSDP1, _FLAT = "torch.distributed.fsdp._runtime_utils", "torch.distributed.fsdp._flat_param"
_FSDP2_STATE = "torch.distributed.fsdp._fully_shard._fsdp_state"
_LOGIC = "safe_modules.fixes.fsdp._gathered"

FIX = Fix(
    id="torch.fsdp-stale-weights",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.3.0",
    changes_results=True,
    symptom="Under FSDP1 or FSDP2, a moving average or a teacher silently keeps the weights of its first forward.",
    cause="The root unit stays gathered for a backward that never comes, and later forwards reuse that copy.",
    remedy="Gather a unit again once its shards have been changed in place. Warn of a change through .data.",
    links=("https://github.com/pytorch/pytorch/issues/117742", "https://github.com/pytorch/pytorch/issues/144289"),
    shared_lines=(
        "aten.lerp_... got mixed torch.Tensor and DTensor",
        "aten.add_... got mixed torch.Tensor and DTensor",
        "aten.copy_... got mixed torch.Tensor and DTensor",
    ),
    relies_on=(
        UNTRACED,
        *READING_TENSORS,
        Names("torch", "Tensor", "_version"),
        Names(_FLAT, "FlatParamHandle", "flat_param needs_unshard uses_sharded_strategy _skipped_use_sharded_views"),
        Names(_FLAT, "FlatParamHandle", "_free_unsharded_flat_param"),
        Names(_FLAT, "FlatParameter", "_local_shard? _params?"),
        Names(FSDP2_UNIT, "FSDPParamGroup", "fsdp_params is_sharded _to_sharded _all_gather_result"),
        Names(FSDP2_PARAMETER, "FSDPParam", "sharded_param _unsharded_param?"),
        Names(_FSDP2_STATE, "FSDPState", "_fsdp_param_groups|_fsdp_param_group _state_ctx _is_root"),
        Names(_FSDP2_STATE, "FSDPStateContext", "all_states"),
    ),
)


@FIX.precedes(_FSDP2_STATE, "FSDPState._root_pre_forward")
def _fsdp2_forward_begins(state: Any, /, *_: Any, **__: Any) -> None:
    """The root looks at all its units, before any is prefetched."""
    from safe_modules.fixes.fsdp import _gathered

    for each in state._state_ctx.all_states if state._is_root else [state]:
        for unit in getattr(each, "_fsdp_param_groups", None) or filter(
            None, [getattr(each, "_fsdp_param_group", None)]
        ):
            _gathered.before_forward(FIX, unit)


@FIX.precedes(FSDP2_UNIT, "FSDPParamGroup._to_unsharded")
def _fsdp2_is_gathered(unit: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.fsdp import _gathered

    _gathered.note(unit, _gathered.Fsdp2)


@FIX.precedes(_FSDP1, "_root_pre_forward", "state")
def _fsdp1_forward_begins(state: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.fsdp import _gathered

    if state._handle:
        _gathered.before_forward(FIX, state._handle)


@FIX.precedes(_FSDP1, "_post_forward_reshard", "state", "handle")
def _fsdp1_forward_ends(state: Any, handle: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.fsdp import _gathered

    if handle and handle.uses_sharded_strategy:
        _gathered.note(handle, _gathered.Fsdp1)


@FIX.precedes(FSDP2_UNIT, "FSDPParamGroup.__init__")
def _fsdp2_is_built(unit: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.fsdp import _gathered

    _gathered.note_new(unit)


@at_steps(FIX, "post")
def _has_stepped(*_: Any) -> None:
    if gathered := sys.modules.get(_LOGIC):
        gathered.after_step(FIX)


@FIX.wraps(
    "torch.distributed.tensor._dispatch",
    "OpDispatcher._try_replicate_spec_for_scalar_tensor",
    "self",
    "op_call",
    "tensor_arg",
)
def _meets_a_plain_tensor(
    original: Callable[..., Any], dispatcher: Any, /, op_call: Any, tensor_arg: Any, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(dispatcher, op_call, tensor_arg, *args, **kwargs)
    except RuntimeError as error:
        if (gathered := sys.modules.get(_LOGIC)) and gathered.is_a_gathered_copy(tensor_arg):
            raise FIX.refusal(
                f"{error} The plain one is a weight that FSDP2 has left gathered after a forward with no backward. "
                "Call reshard() on that module before you update it."
            ) from error
        raise
