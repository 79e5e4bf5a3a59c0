from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules._runtime.functions import untraced_itself
from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import DDP, RANKS, UNTRACED

_STEPS = "safe_modules.ddp._steps"  # Not imported unless there has been a DDP.

FIX = Fix(
    id="torch.ddp-unused-parameters",
    kinds=("repairs", "refuses", "warns"),
    added_in="0.1.0",
    symptom='DDP raises "Expected to have finished reduction in the prior iteration", and its peers hang.',
    cause="The reducer waits for a gradient for every parameter, so a rank that skips one never finishes the step.",
    remedy="When backward ends, hand the reducer zeros for what is missing, and restore None where no rank had more.",
    links=(
        "https://github.com/pytorch/pytorch/issues/128949",
        "https://github.com/pytorch/pytorch/issues/24005",
        "https://github.com/huggingface/accelerate/issues/2017",
    ),
    log_lines=(
        "Expected to have finished reduction",
        "parameters that were not used in producing loss",
        "parameters that were not used in producing the loss",
        "Parameter indices which did not receive grad",
    ),
    relies_on=(
        *RANKS,
        Names(
            DDP,
            "DistributedDataParallel",
            "reducer? process_group mixed_precision require_backward_grad_sync require_forward_param_sync _join_config "
            "gradient_as_bucket_view _comm_hooks? _use_python_reducer? _delay_all_reduce_params _has_rebuilt_buckets? "
            "_build_params_for_reducer|_build_parameters_for_reducer",
        ),
        Names(
            DDP,
            "dist.Reducer",
            "_autograd_hook _check_reducer_finalized _rebuild_buckets get_backward_stats prepare_for_backward",
        ),
        Names("torch.distributed.distributed_c10d", "_world", "pg_map"),
        Names(DDP, "dist.ProcessGroupGloo", "_get_sequence_number_for_group"),
        Names("torch", "_C", "_current_graph_task_id _current_autograd_node _will_engine_execute_node"),
        UNTRACED,
        Names("torch", "Tensor", "_backward_hooks _version"),
        Names("torch", "autograd", "_get_sequence_nr"),
        Names("torch", "_C._functions.AccumulateGrad", "_sequence_nr"),
        Names("torch", "autograd.Variable._execution_engine", "queue_callback"),
        Names("torch._dynamo.compiled_autograd", "", "compiled_autograd_enabled"),
    ),
    acts_together=True,
)


@FIX.wraps(DDP, "DistributedDataParallel._ddp_init_helper", "self", "parameters", "expect_sparse_gradient")
def _build_reducer(
    original: Callable[..., None], ddp: Any, /, parameters: Any, expect_sparse_gradient: Any, *args: Any, **kwargs: Any
) -> None:
    from safe_modules.ddp import _steps

    build = functools.partial(original, ddp, parameters, expect_sparse_gradient, *args, **kwargs)
    _steps.build_reducer(build, ddp, parameters, expect_sparse_gradient, FIX)


@FIX.wraps(DDP, "_verify_param_shape_across_processes", "process_group")
def _verify_shapes(original: Callable[..., Any], /, process_group: Any, *args: Any, **kwargs: Any) -> Any:
    """The constructor's first collective, which no rank leaves before all have come. A copy makes none."""
    from safe_modules._runtime.ranks import Ranks

    ranks = Ranks.of(process_group)
    ranks.announce(FIX.id)
    result = original(process_group, *args, **kwargs)
    ranks.all_have(FIX.id, have_met=True)
    return result


@FIX.wraps(DDP, "DistributedDataParallel._pre_forward", prepare=untraced_itself)
def _pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.ddp import _steps

    if not ddp._use_python_reducer:
        _steps.adopt(ddp, FIX)
    return _steps.pre_forward(original, ddp, *args, **kwargs)


@FIX.wraps(DDP, "DistributedDataParallel._post_forward", "self", "output", prepare=untraced_itself)
def _post_forward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.ddp import _steps

    return _steps.post_forward(original, *args, **kwargs)


@FIX.wraps("torch.autograd.graph", "_engine_run_backward", "t_outputs", prepare=untraced_itself)
def _run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    run_backward = getattr(sys.modules.get(_STEPS), "run_backward", None)
    return original(*args, **kwargs) if run_backward is None else run_backward(original, *args, **kwargs)


@FIX.wraps("torch.distributed", "Reducer.prepare_for_backward", prepare=untraced_itself)
def _arm_reducer(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
    from safe_modules.ddp import _steps

    _steps.prepare_for_backward(original, *args, **kwargs)


def _send_or_receive(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    counting = getattr(sys.modules.get(_STEPS), "send_or_receive", None)
    return original(*args, **kwargs) if counting is None else counting(original, *args, **kwargs)


# Dynamo knows `dist.isend` and its like by their identity, so the hooks sit below them.
for _name in ("send", "recv", "recv_anysource"):
    FIX.wraps("torch.distributed.distributed_c10d", f"ProcessGroup.{_name}", prepare=untraced_itself)(_send_or_receive)
