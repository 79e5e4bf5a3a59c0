"""What several of the fixes on torch's functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Literal

from safe_modules.engine.fix import Fix, Function, Hook, Moment, Names

DDP = "torch.nn.parallel.distributed"
FSDP1 = "torch.distributed.fsdp.fully_sharded_data_parallel"
FSDP2_PARAMETER = "torch.distributed.fsdp._fully_shard._fsdp_param"
FSDP2_UNIT = "torch.distributed.fsdp._fully_shard._fsdp_param_group"

ONLY_READS_A_NORM = 1e4
"""A clip with such a limit only reads a norm, which a script may do on one rank alone."""

UNTRACED = Names("torch", "_C._dynamo.eval_frame", "_FrameAction _FrameExecStrategy set_code_exec_strategy")
"""What the next two rely on. They are for a hook's `prepare`."""


def untraced(function: Callable[..., Any]) -> None:
    from safe_modules._runtime.untraced import untraced

    untraced(function)


def untraced_itself(function: Callable[..., Any]) -> None:
    from safe_modules._runtime.untraced import untraced_itself

    untraced_itself(function)


def at_steps(fix: Fix, when: Literal["pre", "post"]) -> Callable[[Function], Function]:
    """Decorates a `listener(optimizer, args, kwargs)` for the steps of all optimizers, except compiled ones."""
    return fix.hears(Names("torch.optim.optimizer", "", f"register_optimizer_step_{when}_hook"))


def _after_wrapping(listener: Callable[[Any], None], original: Any, unit: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._fsdp.shards import watch

    original(unit, *args, **kwargs)
    if watch(unit):
        listener(unit)


fsdp1_shards = Moment(
    (Hook(FSDP1, "FullyShardedDataParallel.__init__", _after_wrapping),),
    (
        Names("torch.distributed.fsdp._common_utils", "_FSDPState", "_handle compute_device training_state"),
        Names(
            "torch.distributed.fsdp._flat_param",
            "FlatParamHandle",
            "flat_param uses_sharded_strategy _get_flat_param_offsets",
        ),
        Names("torch.distributed.fsdp._flat_param", "FlatParameter", "_params _is_padding_mask"),
    ),
)
"""`listener(unit)`, for a unit whose parameters are split between ranks. `_fsdp.shards` knows them from then on."""
