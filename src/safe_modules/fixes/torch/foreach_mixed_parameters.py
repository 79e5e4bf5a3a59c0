from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced
from safe_modules.engine.fix import BugReport, Fix, Names

FIX = Fix(
    id="torch.foreach-mixed-parameters",
    kinds=("repairs",),
    added_in="0.2.0",
    symptom="On a GPU, an optimizer's step on a tensor-parallel model raises 'got mixed torch.Tensor and DTensor'.",
    cause="The foreach and fused kernels get all parameters of one device and dtype in one call, sharded or not.",
    remedy="Make one call for the DTensors and one for the rest.",
    affected="torch 2.13",
    links=("https://github.com/pytorch/pytorch/issues/183207",),
    log_lines=("aten._foreach_... got mixed torch.Tensor and DTensor", "aten._fused_... got mixed torch.Tensor"),
    relies_on=(Names("torch.distributed.tensor._api", "DTensor._op_dispatcher", "_allow_implicit_replication"),),
    no_diff_because="The groups are keyed in C++ by device and dtype, and every optimizer unpacks just those two.",
    bug_report=BugReport(
        title="foreach and fused optimizers refuse DTensors beside plain parameters",
        proposal=(
            "Have `_group_tensors_by_device_and_dtype` also keep tensor subclasses apart from plain tensors, so that "
            "each kind gets a kernel call of its own. Its key is now the pair that the optimizers unpack, so they "
            "change with it."
        ),
    ),
)


@FIX.wraps("torch.optim.optimizer", "Optimizer._group_tensors_by_device_and_dtype", "tensorlistlist")
def _group_tensors(original: Callable[..., Any], /, tensorlistlist: Any, *args: Any, **kwargs: Any) -> Any:
    groups = original(tensorlistlist, *args, **kwargs)
    if not is_being_traced() and "torch.distributed.tensor" in sys.modules:
        from safe_modules.nn._tp.optimizers import are_mixed, group_apart

        if any(are_mixed(lists[0]) for lists, _ in groups.values()):
            FIX.repaired("stepped plain parameters and DTensors in separate kernel calls")
            return group_apart(groups)
    return groups
