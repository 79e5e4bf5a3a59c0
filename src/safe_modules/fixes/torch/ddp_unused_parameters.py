from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine import interventions
from safe_modules.engine.fix import Fix, Hook
from safe_modules.fixes._ranks import announce

ID = "torch.ddp-unused-parameters"
MODULE = "torch.nn.parallel.distributed"


def _can_apply() -> bool:
    import torch.distributed

    if torch.distributed.is_available():
        from safe_modules.ddp._reducer import check_available

        check_available()
    return torch.distributed.is_available()


def _untraced(function: Callable[..., Any]) -> None:
    from safe_modules.ddp._untraced import untraced_itself

    untraced_itself(function)


def _listener() -> Any:
    from safe_modules.ddp._report import Listener

    return Listener(functools.partial(interventions.tally, ID), functools.partial(interventions.log_first, ID))


def _init(original: Callable[..., None], ddp: Any, /, *args: Any, **kwargs: Any) -> None:
    original(ddp, *args, **kwargs)
    # Without `init_sync` the constructor is no collective, and one rank may call it alone.
    if kwargs.get("init_sync", True) and not (ddp.find_unused_parameters or ddp.static_graph):
        announce(ID, ddp.process_group)(just_synchronised=True)


def _build_reducer(
    original: Callable[..., None], ddp: Any, /, parameters: Any, sparse: Any, *args: Any, **kwargs: Any
) -> None:
    from safe_modules.ddp import _steps

    original(ddp, parameters, sparse, *args, **kwargs)
    _steps.track(ddp, parameters, sparse, _listener())


def _pre_forward(original: Callable[..., Any], ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.ddp import _steps

    if not ddp._use_python_reducer:
        _steps.adopt(ddp, _listener)
    return _steps.pre_forward(original, ddp, *args, **kwargs)


def _post_forward(original: Callable[..., Any], ddp: Any, /, output: Any) -> Any:
    from safe_modules.ddp import _steps

    return _steps.post_forward(original, ddp, output)


def _run_backward(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    from safe_modules.ddp import _steps

    return _steps.run_backward(original, *args, **kwargs)


FIX = Fix(
    id=ID,
    symptom='DDP raises "Expected to have finished reduction in the prior iteration", and its peers hang.',
    cause="The reducer waits for a gradient for every parameter, so a rank that skips one never finishes the step.",
    remedy="When backward ends, hand the reducer zeros for what is missing, and restore None where no rank had more.",
    affected="torch 2.7.1 to 2.16.0, at least",
    links=(
        "https://github.com/pytorch/pytorch/issues/128949",
        "https://github.com/pytorch/pytorch/issues/24005",
        "https://github.com/huggingface/accelerate/issues/2017",
    ),
    log_lines=(
        "Expected to have finished reduction",
        "parameters that were not used in producing loss",
        "Parameter indices which did not receive grad",
    ),
    hooks=(
        Hook(MODULE, "DistributedDataParallel.__init__", _init),
        Hook(
            MODULE,
            "DistributedDataParallel._ddp_init_helper",
            _build_reducer,
            parameters=("self", "parameters", "expect_sparse_gradient"),
        ),
        Hook(MODULE, "DistributedDataParallel._pre_forward", _pre_forward, prepare=_untraced),
        Hook(MODULE, "DistributedDataParallel._post_forward", _post_forward, ("self", "output"), prepare=_untraced),
        Hook("torch.autograd.graph", "_engine_run_backward", _run_backward, ("t_outputs",), prepare=_untraced),
    ),
    is_needed=_can_apply,
    no_diff_because="It belongs in the C++ reducer, and would take well over 100 lines there.",
)
