from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced
from safe_modules._runtime.state import shadowed
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.fsdp import fsdp1_shards

FIX = Fix(
    id="torch.fsdp-scaler",
    kinds=("repairs", "warns"),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under FSDP1 with a plain GradScaler, only some ranks skip a step that overflows, and scales drift apart.",
    cause="Each rank's scaler looks only at that rank's shard of the gradient.",
    remedy="At scaler.step, all-reduce whether an overflow was found. If some rank has nothing to train, only warn.",
    links=("https://github.com/pytorch/pytorch/pull/76918", "https://github.com/facebookresearch/fairscale/issues/754"),
    relies_on=(
        *RANKS,
        Names("torch.amp.grad_scaler", "GradScaler", "_per_optimizer_states? _unscale_grads_"),
        Names("torch.optim.adam", "Adam", "_step_supports_amp_scaling?"),
    ),
    acts_together=True,
)


@FIX.wraps("torch.amp.grad_scaler", "GradScaler.step", "self", "optimizer")
def _step(original: Callable[..., Any], scaler: Any, /, optimizer: Any, *args: Any, **kwargs: Any) -> Any:
    """Here and not in `unscale_`, which one rank may call early, to log its gradients."""
    if (
        is_being_traced()
        or not scaler.is_enabled()
        or not (shards := sys.modules.get("safe_modules.fixes.fsdp._shards"))
    ):
        return original(scaler, optimizer, *args, **kwargs)
    state = scaler._per_optimizer_states[id(optimizer)]
    is_fused = getattr(optimizer, "_step_supports_amp_scaling", False)
    is_unscaled = state["stage"].name == "UNSCALED"
    if _shares_in_unscale(scaler) and (is_unscaled or not is_fused):
        return original(scaler, optimizer, *args, **kwargs)
    parameters = [each for group in getattr(optimizer, "param_groups", ()) for each in group["params"]]
    members = {sharding: own for sharding, own in shards.by_sharding(parameters).items() if sharding}
    if not all(shards.involve_every_rank(own, sharding) for sharding, own in members.items()):
        FIX.warn(
            "some ranks may hold no part of what this optimizer trains, and so may not call scaler.step. After an "
            "overflow the ranks' scales will then differ. Use ShardedGradScaler, and call its unscale_, step and "
            "update on every rank."
        )
        return original(scaler, optimizer, *args, **kwargs)
    if not (shardings := [each for each in members if each.all_have(FIX.id)]):
        return original(scaler, optimizer, *args, **kwargs)

    def share(found: Any) -> Any:
        only_elsewhere = shards.share_overflow(found, shardings)
        if (only_elsewhere.is_cpu or not is_fused) and only_elsewhere:  # A fused step must not wait for the device.
            FIX.repaired("skipped a step in which only other ranks' shards of the gradient overflowed")
        return found

    if is_unscaled:
        share(state["found_inf_per_device"])
        return original(scaler, optimizer, *args, **kwargs)
    unscale = scaler._unscale_grads_
    with shadowed(scaler, "_unscale_grads_", lambda *given, **named: share(unscale(*given, **named))):
        return original(scaler, optimizer, *args, **kwargs)


def _shares_in_unscale(scaler: Any) -> bool:
    module = sys.modules.get("torch.distributed.fsdp.sharded_grad_scaler")
    return module is not None and isinstance(scaler, module.ShardedGradScaler)


@FIX.on(fsdp1_shards)
def _announce(unit: Any) -> None:
    from safe_modules._runtime.ranks import Ranks

    Ranks.of(unit.process_group).announce(FIX.id)
