from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, listing
from safe_modules.engine.fix import BugReport, Fix, Names
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.torch import FSDP2_PARAMETER, FSDP2_UNIT, UNTRACED, untraced, untraced_itself

FIX = Fix(
    id="torch.fsdp2-branches",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under FSDP2, ranks that use different parameters of a unit get wrong gradients with no error, or hang.",
    cause="Each rank packs the gradients that it has end to end, and the buffers are summed by position.",
    remedy="Agree on the parameters that any rank has used, and send zeros for those that this one has not.",
    affected="torch 2.13.0, at least",
    links=("https://github.com/pytorch/pytorch/issues/158719",),
    relies_on=(
        *RANKS,
        UNTRACED,
        Names(
            FSDP2_UNIT,
            "FSDPParamGroup",
            "fsdp_params mesh_info device device_handle comm_ctx reduce_grads all_reduce_grads "
            "_reduce_scatter_process_group",
        ),
        Names(FSDP2_UNIT, "FSDPCommContext", "reduce_scatter_stream all_reduce_stream"),
        Names(
            FSDP2_PARAMETER,
            "FSDPParam",
            "sharded_param unsharded_param _unsharded_param unsharded_accumulated_grad to_accumulated_grad_if_needed "
            "_param_fqn",
        ),
        Names("torch.distributed.fsdp._fully_shard._fsdp_common", "FSDPMeshInfo", "shard_process_group"),
        Names("torch.distributed.fsdp._fully_shard._fsdp_common", "DDPMeshInfo", "replicate_process_group"),
    ),
    acts_together=True,
    no_diff_because="Upstream has chosen an option, and a default that adds a collective is for it to weigh.",
    bug_report=BugReport(
        title="FSDP2 silently sums unrelated gradients when ranks use different parameters of one unit",
        proposal=(
            "set_reduce_scatter_unused_params avoids it, but must be known about, and gives a parameter that no rank "
            "used a gradient of zero, which AdamW then moves. Before a unit's reduce-scatter, all-reduce one flag for "
            "each parameter on that stream, and add zeros for those that only other ranks have. A rank that has all "
            "its gradients need not read the flags, so a healthy step gains no host synchronisation."
        ),
    ),
)

_restricted_passes: list[None] = []
"""An entry for each backward with `inputs` that is running. Not by thread: a device runs backward on its own."""


@FIX.wraps(FSDP2_UNIT, "FSDPParamGroup.__init__")
def _init(original: Callable[..., None], unit: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules._fsdp.branches import announce

    original(unit, *args, **kwargs)
    announce(FIX.id, unit)


@FIX.wraps(FSDP2_UNIT, "FSDPParamGroup.post_backward", prepare=untraced)
def _post_backward(original: Callable[..., Any], unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and unit.reduce_grads and not getattr(unit, "reduce_scatter_unused_params", False):
        from safe_modules._fsdp.branches import fill_gaps

        if gaps := fill_gaps(FIX.id, unit, bool(_restricted_passes)):
            FIX.repaired(
                f"sent zeros for {listing((str(each._param_fqn) for each in gaps), 4)}, which only other ranks used"
            )
    return original(unit, *args, **kwargs)


@FIX.wraps("torch.autograd.graph", "_engine_run_backward", "t_outputs", prepare=untraced_itself)
def _run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Before `inputs` come the roots, their gradients, `retain_graph` and `create_graph`.
    if len(args) < 5 or not args[4]:
        return original(*args, **kwargs)
    _restricted_passes.append(None)
    try:
        return original(*args, **kwargs)
    finally:
        _restricted_passes.pop()
