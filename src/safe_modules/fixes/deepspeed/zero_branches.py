from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Hook
from safe_modules.engine.interventions import fire
from safe_modules.fixes._ranks import announce
from safe_modules.fixes.deepspeed import STAGE_1_AND_2

ID = "deepspeed.zero-branches"
_ORDER = "_safe_modules_order"


def _init(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    import torch.distributed as dist

    from safe_modules._deepspeed.gradient_order import GradientOrder

    original(optimizer, *args, **kwargs)
    # ZenFlow fills the buckets in its own way, and releases before 0.17 keep them in other attributes.
    has_known_buckets = hasattr(optimizer, "ipg_buckets") and not getattr(optimizer, "zenflow", False)
    if has_known_buckets and dist.get_world_size(optimizer.dp_process_group) > 1:
        announce(ID, optimizer.dp_process_group)()
        vars(optimizer)[_ORDER] = GradientOrder(optimizer)


def _enqueue(original: Callable[..., None], optimizer: Any, /, param: Any, i: int) -> None:
    order = vars(optimizer).get(_ORDER)
    if order is None or order.is_sending:
        return original(optimizer, param, i)
    order.arrive(param)


def _reduce(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    order = vars(optimizer).get(_ORDER)
    if order is None or order.may_reduce():
        original(optimizer, *args, **kwargs)


def _epilogue(original: Callable[..., None], optimizer: Any, /) -> None:
    order = vars(optimizer).get(_ORDER)
    if order is None:
        original(optimizer)
    elif order.finish(lambda: original(optimizer)):
        fire(ID, "lined up the ranks' gradients, after a backward pass that skipped parameters or changed their order")


FIX = Fix(
    id=ID,
    symptom="Under ZeRO-1 or ZeRO-2, ranks that take different branches get wrong updates with no error, or hang.",
    cause="Each rank packs the gradients that it has into buckets, and the buckets are summed by position.",
    remedy="Agree on an order in the first pass, hold back gradients that come out of turn, and fill gaps with zeros.",
    affected="deepspeed 0.17.2 to 0.20.3, at least",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7044",),
    hooks=(
        Hook(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.__init__", _init),
        Hook(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer.reduce_independent_p_g_buckets_and_remove_grads",
            _enqueue,
            ("self", "param", "i"),
        ),
        Hook(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_ipg_grads", _reduce),
        Hook(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue", _epilogue),
    ),
    no_diff_because="Keeping the overlap and the memory of a healthy run takes some 160 lines.",
)
