"""The hooks that the four watchers share: groups, models, backward passes and steps."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, at_steps
from safe_modules.fixes.fsdp import FSDP1
from safe_modules.fixes.watch import C10D, LOOKING
from safe_modules.fixes.watch.non_finite import NOT_FINITE
from safe_modules.fixes.watch.parted_replicas import PARTED
from safe_modules.fixes.watch.stalled_ranks import STALLED
from safe_modules.fixes.watch.unit_order import ORDER
from safe_modules.fixes.zero import ENGINE

FOLLOWING = Fix(
    id="torch.watchers",
    kinds=(),
    added_in="0.3.0",
    symptom="A job hangs, or computes wrong numbers, through a fault that no fix knows.",
    cause="Nothing follows the job as it runs.",
    remedy="Count its steps, and keep a thread that talks to the other ranks' threads.",
    relies_on=(
        *RANKS,
        *LOOKING,
        Names("torch", "_C", "_current_graph_task_id"),
        Names(C10D, "ProcessGroup", "_get_sequence_number_for_group"),
        Names(C10D, "_world", "pg_names"),
    ),
    serves=(STALLED, ORDER, PARTED, NOT_FINITE),
)


@FOLLOWING.looks_at(C10D, "_update_default_pg")
def _default_group_changes(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    original(*args, **kwargs)
    FOLLOWING.attempt(_follow_the_group, is_new=True)


def _follow_the_group(is_new: bool = False) -> None:
    """Also called later, since a script may patch after it has made its group."""
    if sys.modules["torch.distributed"].is_available():
        from safe_modules.fixes.watch import _thread

        _thread.follow(_thread.Watchers(FOLLOWING, STALLED, NOT_FINITE), is_new)


@FOLLOWING.precedes(C10D, "destroy_process_group", "group")
def _group_is_destroyed(group: Any = None, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _thread

    if group is None or group is sys.modules["torch.distributed"].group.WORLD:
        _thread.leave("has destroyed its process group")


@FOLLOWING.precedes(FSDP1, "FullyShardedDataParallel.__init__")
@FOLLOWING.precedes("torch.nn.parallel.distributed", "DistributedDataParallel.__init__")
@FOLLOWING.precedes("torch.distributed.tensor.parallel.api", "parallelize_module", "module")
@FOLLOWING.precedes("torch.distributed.tensor._api", "distribute_module", "module")
def _model_is_distributed(model: Any = None, /, *_: Any, module: Any = None, **__: Any) -> None:
    from safe_modules.fixes.watch import _weights

    _weights.note_model(module if model is None else model)
    _follow_the_group()


@FOLLOWING.precedes("torch.distributed.fsdp._fully_shard._fsdp_state", "FSDPState.init", "self", "modules")
def _fsdp2_shards(_state: Any, modules: Any, *_: Any, **__: Any) -> None:
    for module in modules:
        _model_is_distributed(module)


@FOLLOWING.precedes("torch.optim.optimizer", "Optimizer.__init__")
def _optimizer_is_built(optimizer: Any, /, *_: Any, **__: Any) -> None:
    from safe_modules.fixes.watch import _progress

    _progress.steps_of(optimizer)
    _follow_the_group()


@FOLLOWING.precedes("torch.autograd.graph", "_engine_run_backward", "t_outputs")
def _backward_begins(roots: Any, /, *_: Any, accumulate_grad: bool = False, **__: Any) -> None:
    """`autograd.grad` does not count. The compiler calls it too, and on some ranks more often than on others."""
    from safe_modules.fixes.watch import _finite, _progress, _replicas

    if not accumulate_grad:
        PARTED.attempt(_replicas.before_autograd_grad)
    elif _progress.begin_backward():
        PARTED.attempt(_replicas.before_backward, PARTED)
        NOT_FINITE.attempt(_finite.before_backward, NOT_FINITE, roots)


@at_steps(FOLLOWING, "pre")
def _step_begins(stepper: Any, *_: Any) -> None:
    from safe_modules.fixes.watch import _finite, _progress, _replicas

    if steps := _progress.begin_step(stepper):
        NOT_FINITE.attempt(_finite.before_step, NOT_FINITE, stepper, steps)
        PARTED.attempt(_replicas.before_step, PARTED, stepper, steps)


@at_steps(FOLLOWING, "post")
def _step_ends(stepper: Any, *_: Any) -> None:
    from safe_modules.fixes.watch import _finite, _progress, _replicas

    if steps := _progress.end_step(stepper):
        PARTED.attempt(_replicas.after_step, stepper, steps)
        if steps.count_one() and steps.is_watched:
            NOT_FINITE.attempt(_finite.after_step, NOT_FINITE, stepper, steps)


@FOLLOWING.looks_at(ENGINE, "DeepSpeedEngine._take_model_step")
def _engine_steps(original: Callable[..., Any], engine: Any, /, *args: Any, **kwargs: Any) -> Any:
    """ZeRO steps the optimizer once for each part of its master weights, and that counts as one step."""
    from safe_modules.fixes.watch import _progress

    FOLLOWING.attempt(_follow_the_group)
    FOLLOWING.attempt(_step_begins, engine)
    _progress.is_in_an_engine = True
    try:
        result = original(engine, *args, **kwargs)
    finally:
        _progress.is_in_an_engine = False
    FOLLOWING.attempt(_step_ends, engine)
    return result
