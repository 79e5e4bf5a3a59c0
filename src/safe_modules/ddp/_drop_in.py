"""Switches one DDP module over."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel.distributed import DistributedDataParallel

from safe_modules._runtime.events import Reporter
from safe_modules._runtime.untraced import untraced_itself
from safe_modules.ddp import _reducer, _steps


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
    original, arm = torch.autograd._engine_run_backward, dist.Reducer.prepare_for_backward

    @functools.wraps(original)
    @untraced_itself
    def run_backward(*args: Any, **kwargs: Any) -> Any:
        return _steps.run_backward(original, *args, **kwargs)

    def prepare_for_backward(*args: Any, **kwargs: Any) -> None:
        _steps.prepare_for_backward(arm, *args, **kwargs)

    torch.autograd._engine_run_backward = run_backward
    dist.Reducer.prepare_for_backward = prepare_for_backward  # type: ignore[method-assign]
    for name in ("send", "recv", "recv_anysource"):
        setattr(dist.ProcessGroup, name, _counted(getattr(dist.ProcessGroup, name), name))


def _counted(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    def counted(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        _steps.count_message(self)
        return method(self, *args, **kwargs)

    # pybind sends a call on a Python subclass back to it, unless the calling frame has the method's name.
    counted.__code__ = counted.__code__.replace(co_name=name)
    return untraced_itself(counted)
