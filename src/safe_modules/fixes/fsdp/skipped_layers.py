"""Layers of an FSDP2 unit that only some ranks, or only some micro-batches, use."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.events import is_being_traced, listing
from safe_modules._runtime.functions import untraced, untraced_itself
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import RANKS, UNTRACED
from safe_modules.fixes.fsdp import FSDP2_PARAMETER, FSDP2_UNIT

BRANCHES = Fix(
    id="torch.fsdp2-branches",
    kinds=("repairs",),
    added_in="0.2.0",
    changes_results=True,
    symptom="Under FSDP2, ranks that use different parameters of a unit get wrong gradients with no error, or hang.",
    cause="Each rank packs the gradients that it has end to end, and the buffers are summed by position.",
    remedy="Agree on the parameters that any rank has used, and send zeros for those that this one has not.",
    links=("https://github.com/pytorch/pytorch/issues/158719",),
    relies_on=(
        *RANKS,
        UNTRACED,
        Names(
            FSDP2_UNIT,
            "FSDPParamGroup",
            "fsdp_params mesh_info device device_handle comm_ctx reduce_grads all_reduce_grads "
            "_reduce_scatter_process_group _training_state _partial_reduce_output",
        ),
        Names(FSDP2_UNIT, "FSDPParamGroup", "_get_partial_reduce_grad", new_in="2.15"),
        Names("torch", "_C", "_current_graph_task_id"),
        Names(FSDP2_UNIT, "FSDPCommContext", "reduce_scatter_stream? all_reduce_stream?"),
        Names(
            FSDP2_PARAMETER,
            "FSDPParam",
            "sharded_param unsharded_param _unsharded_param? unsharded_accumulated_grad _param_fqn "
            "padded_sharded_param_size "
            "to_accumulated_grad_if_needed|unsharded_grad_dtype",
        ),
        Names("torch.distributed.fsdp._fully_shard._fsdp_common", "FSDPMeshInfo", "shard_process_group"),
        Names("torch.distributed.fsdp._fully_shard._fsdp_common", "DDPMeshInfo", "replicate_process_group"),
    ),
    acts_together=True,
)

_restricted_passes: list[None] = []
"""An entry for each backward with `inputs` that is running. Not by thread: a device runs backward on its own."""


@BRANCHES.wraps(FSDP2_UNIT, "FSDPParamGroup.__init__")
def _init(original: Callable[..., None], unit: Any, /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.fixes.fsdp._branches import announce

    original(unit, *args, **kwargs)
    announce(BRANCHES.id, unit)


@BRANCHES.wraps(FSDP2_UNIT, "FSDPParamGroup.post_backward", prepare=untraced)
def _post_backward(original: Callable[..., Any], unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not is_being_traced() and unit.reduce_grads and not getattr(unit, "reduce_scatter_unused_params", False):
        from safe_modules.fixes.fsdp._branches import align_partial_sum, fill_gaps

        if gaps := fill_gaps(BRANCHES.id, unit, bool(_restricted_passes)):
            BRANCHES.repaired(
                f"sent zeros for {listing((str(each._param_fqn) for each in gaps), 4)}, which only other ranks or "
                "earlier micro-batches used"
            )
        if align_partial_sum(unit):
            BRANCHES.repaired("made room in HSDP's partial sum for parameters that earlier micro-batches did not use")
    return original(unit, *args, **kwargs)


@BRANCHES.wraps("torch.autograd.graph", "_engine_run_backward", "t_outputs", prepare=untraced_itself)
def _run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    # Before `inputs` come the roots, their gradients, `retain_graph` and `create_graph`.
    if len(args) < 5 or not args[4]:
        return original(*args, **kwargs)
    _restricted_passes.append(None)
    try:
        return original(*args, **kwargs)
    finally:
        _restricted_passes.pop()


DTYPES = Fix(
    id="torch.fsdp2-mixed-dtypes",
    kinds=("repairs",),
    added_in="0.2.0",
    symptom=(
        'FSDP2 with a reduce_dtype raises "expects uniform gradient dtype" when only the last micro-batch uses a '
        "layer, or an AttributeError if that layer is a unit of its own."
    ),
    cause="Without gradient sync, gradients are kept in the reduce dtype. One that comes with the last batch is not.",
    remedy="Cast that gradient like the others, and pass over a unit that has never run.",
    links=("https://github.com/pytorch/pytorch/issues/196996",),
    log_lines=("reduce-scatter expects uniform gradient dtype", "has no attribute '_unsharded_param'"),
    relies_on=(
        UNTRACED,
        Names(FSDP2_UNIT, "FSDPParamGroup", "fsdp_params reduce_grads"),
        Names(FSDP2_PARAMETER, "FSDPParam", "_unsharded_param? unsharded_accumulated_grad reduce_dtype?"),
        Names(FSDP2_PARAMETER, "FSDPParam", "to_accumulated_grad_if_needed|unsharded_grad_dtype"),
    ),
)


@DTYPES.wraps(FSDP2_UNIT, "FSDPParamGroup.post_backward", prepare=untraced)
def _cast_before_reducing(original: Callable[..., Any], unit: Any, /, *args: Any, **kwargs: Any) -> Any:
    if unit.reduce_grads and not is_being_traced():
        fills_gaps = getattr(unit, "reduce_scatter_unused_params", False)
        fresh = [each for each in unit.fsdp_params if each.unsharded_accumulated_grad is None]
        for parameter in fresh if len(fresh) < len(unit.fsdp_params) else ():
            whole = getattr(parameter, "_unsharded_param", None)
            if fills_gaps and whole is not None and whole.requires_grad and whole.grad is None:
                whole.grad = sys.modules["torch"].zeros_like(whole)  # FSDP2's own zeros would not be cast.
            parameter.to_accumulated_grad_if_needed()
            if parameter.unsharded_accumulated_grad is not None:
                DTYPES.repaired("cast a gradient that only the last micro-batch produced to the reduce dtype")
    return original(unit, *args, **kwargs)


@DTYPES.wraps(FSDP2_PARAMETER, "FSDPParam.to_accumulated_grad_if_needed", gone_in="2.15")
def _to_accumulated(original: Callable[..., None], parameter: Any, /, *args: Any, **kwargs: Any) -> None:
    if parameter.reduce_dtype is None or hasattr(parameter, "_unsharded_param"):
        return original(parameter, *args, **kwargs)
    DTYPES.repaired("passed over a unit that has not run yet, when a micro-batch's gradients were put aside")


@DTYPES.probe
def _puts_gradients_aside() -> bool:
    """From torch 2.15, `.grad` itself accumulates in the reduce dtype, and the copy for the reduction casts."""
    return hasattr(sys.modules[FSDP2_PARAMETER].FSDPParam, "to_accumulated_grad_if_needed")
