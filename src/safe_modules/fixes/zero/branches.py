from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.state import Attachment
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.zero import ENGINE, STAGE_1_AND_2

FIX = Fix(
    id="deepspeed.zero-branches",
    kinds=("repairs",),
    added_in="0.1.0",
    changes_results=True,
    symptom="Under ZeRO-1 or ZeRO-2, ranks that take different branches get wrong updates with no error, or hang.",
    cause="Each rank packs the gradients that it has into buckets, and the buckets are summed by position.",
    remedy="Agree on an order in the first pass, hold back gradients that come out of turn, and fill gaps with zeros.",
    links=("https://github.com/deepspeedai/DeepSpeed/issues/7044",),
    relies_on=(
        *RANKS,
        Names(
            STAGE_1_AND_2,
            "DeepSpeedZeroOptimizer",
            "ipg_buckets dp_process_group bit16_groups get_gradient_for_reduction extra_large_param_to_reduce "
            "use_grad_accum_attribute gradient_accumulation_dtype backward_prologue",
        ),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer", "setup_buckets zenflow", new_in="0.18.3"),
        Names(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.clear_grad_attribute", "grad_accum"),
        Names(STAGE_1_AND_2, "IPGBucket", "params grads index clear"),
    ),
    acts_together=True,
)

_orders: Attachment[Any] = Attachment("order")


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.__init__")
def _init(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._runtime.ranks import Ranks
    from safe_modules.fixes.zero._gradient_order import GradientOrder

    original(optimizer, *args, **kwargs)
    ranks, world = Ranks.of(optimizer.dp_process_group), Ranks.of()
    if not ranks.has_peers or getattr(optimizer, "zenflow", False):  # ZenFlow fills the buckets in its own way.
        return
    # Since `_announce`, the engine has made its groups and broadcast the model, which brings all its ranks together.
    if world.all_have(FIX.id, have_met=True) if ranks.size == world.size else ranks.all_have(FIX.id):
        _orders.set(optimizer, GradientOrder(optimizer, ranks))


@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _announce(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._runtime.ranks import Ranks

    Ranks.of().announce(FIX.id)
    original(*args, **kwargs)


@FIX.wraps(
    STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_independent_p_g_buckets_and_remove_grads", "self", "param", "i"
)
def _enqueue(original: Callable[..., None], optimizer: Any, /, param: Any, i: int, *args: Any, **kwargs: Any) -> None:
    order = _orders.get(optimizer)
    if order is None or order.is_sending:
        return original(optimizer, param, i, *args, **kwargs)
    order.arrive(param, args, kwargs)


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.reduce_ipg_grads")
def _reduce(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    order = _orders.get(optimizer)
    if order is None or order.may_reduce():
        original(optimizer, *args, **kwargs)


@FIX.wraps(STAGE_1_AND_2, "DeepSpeedZeroOptimizer.independent_gradient_partition_epilogue")
def _epilogue(original: Callable[..., None], optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
    order = _orders.get(optimizer)
    if order is None:
        original(optimizer, *args, **kwargs)
    elif order.finish(lambda: original(optimizer, *args, **kwargs)):
        FIX.repaired(
            "lined up the ranks' gradients, after a backward pass that skipped parameters or changed their order"
        )
