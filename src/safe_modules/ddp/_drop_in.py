"""Switches one DDP module over."""

from __future__ import annotations

import functools
from typing import Any

from torch.nn.parallel.distributed import DistributedDataParallel

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.functions import untraced_itself
from safe_modules.ddp import _reducer, _steps
from safe_modules.engine.site import wrap_for_good


def allow_unused_parameters(model: DistributedDataParallel) -> DistributedDataParallel:
    """Let any rank skip any parameters in any step, as `patch_all()` does. Changes `model` in place and returns it.

    Call it on every rank, before the first forward. It also wraps, for good, the functions through which this process
    starts a backward pass, arms a reducer, sends and receives; that changes nothing for other models.
    """
    if type(model) not in (DistributedDataParallel, _Tolerant):
        raise TypeError(f"expected a DistributedDataParallel, not {type(model).__name__}")
    _reducer.check_available()
    if not _steps.is_tracked(model):
        _steps.track(model, *_reducer.list_parameters(model), Reporter())
    if not _steps.is_tracked(model):
        raise RuntimeError("this needs a process group with a store, and the same patches on every rank")
    _wrap_torch()
    model.__class__ = _Tolerant
    return model


class _Tolerant(DistributedDataParallel):
    """A subclass, so that copies and unpickled models stay tolerant."""

    def _ddp_init_helper(self, parameters: Any, expect_sparse_gradient: Any, *args: Any, **kwargs: Any) -> None:
        super()._ddp_init_helper(parameters, expect_sparse_gradient, *args, **kwargs)
        allow_unused_parameters(self)

    @untraced_itself
    def _pre_forward(self, *inputs: Any, **kwargs: Any) -> Any:
        return _steps.pre_forward(DistributedDataParallel._pre_forward, self, *inputs, **kwargs)

    @untraced_itself
    def _post_forward(self, output: Any, *args: Any, **kwargs: Any) -> Any:
        return _steps.post_forward(DistributedDataParallel._post_forward, self, output, *args, **kwargs)


@functools.cache
def _wrap_torch() -> None:
    wrap_for_good("torch.autograd.graph", "_engine_run_backward", _steps.run_backward, untraced_itself)
    wrap_for_good("torch.distributed", "Reducer.prepare_for_backward", _steps.prepare_for_backward)
    for name in ("send", "recv", "recv_anysource"):
        wrap_for_good("torch.distributed", f"ProcessGroup.{name}", _steps.send_or_receive, untraced_itself)
