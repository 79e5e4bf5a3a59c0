from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names

MODULE = "torch.nn.parallel.distributed"

FIX = Fix(
    id="torch.ddp-static-graph-no-sync",
    kinds=("repairs",),
    added_in="0.1.0",
    symptom="DDP with static_graph=True fails an assertion on expect_autograd_hooks_ under no_sync().",
    cause="The first backward of a static graph always reduces, but no_sync() has left the reducer unarmed.",
    remedy="Arm it for that one backward. Averaging a micro-batch early does not change the step's sum.",
    links=("https://github.com/pytorch/pytorch/issues/143580",),
    log_lines=("expect_autograd_hooks_ && no_sync", "expect_autograd_hooks_ && accumul"),
    shared_lines=("expect_autograd_hooks_", "run_backward... returned NULL without setting an exception"),
    relies_on=(
        Names(
            MODULE,
            "DistributedDataParallel",
            "_static_graph_delay_allreduce_enqueued? require_forward_param_sync reducer?",
        ),
        Names(MODULE, "_DDPSink", "ddp_weakref?"),
        Names(MODULE, "dist.Reducer", "prepare_for_backward"),
    ),
)


@FIX.wraps(MODULE, "_DDPSink.backward", "ctx")
def _sink_backward(original: Callable[..., Any], ctx: Any, /, *gradients: Any, **kwargs: Any) -> Any:
    """A static graph's first backward always reduces. Stock has armed the reducer for it unless under `no_sync`."""
    ddp = ctx.ddp_weakref()
    # `require_forward_param_sync` is DDP's own record of whether the last forward armed the reducer.
    if ddp.static_graph and not ddp._static_graph_delay_allreduce_enqueued and not ddp.require_forward_param_sync:
        ddp.reducer.prepare_for_backward([])
        FIX.repaired("synchronised the first micro-batch of a static graph, which DDP must do even under no_sync()")
    return original(ctx, *gradients, **kwargs)
