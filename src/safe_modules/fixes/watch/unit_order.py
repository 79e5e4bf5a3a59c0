"""Ranks that gather or reduce different modules at the same moment."""

from __future__ import annotations

from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import UNTRACED
from safe_modules.fixes.fsdp import FSDP2_PARAMETER
from safe_modules.fixes.zero import PARAMETERS

_FSDP1 = "torch.distributed.fsdp._runtime_utils"
_FSDP2 = "torch.distributed.fsdp._fully_shard._fsdp_collectives"
_ZERO3 = "deepspeed.runtime.zero.parameter_offload"
_COORDINATOR = "deepspeed.runtime.zero.partitioned_param_coordinator"

ORDER = Fix(
    id="torch.unit-order",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="Under FSDP or ZeRO-3, ranks that run different modules compute with mixed-up weights, or hang later.",
    cause="Collectives are paired by their order alone, so one module's shards are gathered with another's.",
    remedy="Compare the order of the modules between ranks, and name the step and each side's module.",
    links=("https://github.com/QwenLM/Qwen3-VL/issues/126", "https://github.com/modelscope/ms-swift/issues/3213"),
    shared_lines=(
        "Invalidate trace cache @ && timeout",
        "Invalidate trace cache @ && Timed out",
        "disagreement between rank0 and rank",
        "Forward order differs across ranks",
        "still have inflight params",
    ),
    relies_on=(
        UNTRACED,
        Names(FSDP2_PARAMETER, "FSDPParam", "_module_info"),
        Names("torch.distributed.fsdp._flat_param", "FlatParamHandle", "needs_unshard process_group"),
        Names(_ZERO3, "", "iter_params z3_leaf_module"),
        Names(_ZERO3, "DeepSpeedZeRoOffload", "module get_param_coordinator"),
        Names(PARAMETERS, "GatheredParameters", "enabled"),
        Names(PARAMETERS, "Init", "ds_process_group ds_status? ds_persist?"),
        Names(PARAMETERS, "Init", "is_external_param? ds_active_sub_modules?"),
    ),
)


@ORDER.precedes(_FSDP2, "foreach_all_gather", "fsdp_params", "group")
def _fsdp2_gathers(fsdp_params: Any, group: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _order

    _order.note(ORDER, group, _order.fsdp2_name(fsdp_params))


@ORDER.precedes(_FSDP2, "foreach_reduce", "fsdp_params", "unsharded_grads", "reduce_scatter_group")
def _fsdp2_reduces(fsdp_params: Any, unsharded_grads: Any, reduce_scatter_group: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _order

    _order.note(ORDER, reduce_scatter_group, _order.fsdp2_name(fsdp_params), is_backward=True)


@ORDER.precedes(_FSDP1, "_unshard", "state", "handle")
def _fsdp1_gathers(state: Any, handle: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _order

    if handle and handle.needs_unshard():
        _order.note(ORDER, handle.process_group, _order.fsdp1_name(state))


@ORDER.precedes(_FSDP1, "_reduce_grad", "state", "handle")
def _fsdp1_reduces(state: Any, handle: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _order

    _order.note(ORDER, handle.process_group, _order.fsdp1_name(state), is_backward=True)


@ORDER.precedes(_ZERO3, "DeepSpeedZeRoOffload.pre_sub_module_forward_function", "self", "sub_module")
def _zero3_runs(offload: Any, /, sub_module: Any, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _zero3_order

    _zero3_order.forward_begins(offload.get_param_coordinator(), offload.module, sub_module)


@ORDER.precedes(_COORDINATOR, "PartitionedParameterCoordinator.fetch_sub_module")
def _zero3_fetches(coordinator: Any, /, current_submodule: Any, forward: bool, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _zero3_order

    _zero3_order.fetch_begins(ORDER, coordinator, current_submodule, is_backward=not forward)


@ORDER.precedes(PARAMETERS, "GatheredParameters.__enter__")
def _zero3_gathers(block: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _zero3_order

    if block.enabled:
        _zero3_order.open_gathers.add(block)


@ORDER.precedes(PARAMETERS, "GatheredParameters.__exit__")
def _zero3_partitions(block: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _zero3_order

    _zero3_order.open_gathers.discard(block)
