"""Internal. Runs one of gloo's in-place collectives on a contiguous copy, since gloo ignores strides."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules._runtime.store import Agreement

patched_groups: weakref.WeakSet[Any] = weakref.WeakSet()
"""Those whose ranks all have the fix. A copy reorders a transposed tensor, so all ranks must make one, or none."""


def create_group(fix_id: str, create: Callable[[], Any], store: Any, name: str, rank: int, size: int) -> Any:
    """gloo connects every pair of ranks as it creates a group, so by then all that have the fix have said so."""
    agreement = Agreement(dist.PrefixStore(f"safe_modules/{name}/{size}", store), fix_id, rank, size)
    result = create()
    with contextlib.suppress(dist.DistError):  # The store's host may have nothing more to do, and have exited.
        if not agreement.objection("a rank lacks it" if agreement.absent_ranks(None) else None, have_met=True):
            patched_groups.add(result[0])
    return result


def has_gaps(tensor: Tensor) -> bool:
    """False for one that is merely transposed."""
    return not tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


def is_on_gloo(group: Any, tensor: Tensor) -> bool:
    try:
        return isinstance(group._get_backend(tensor.device), dist.ProcessGroupGloo)
    except RuntimeError:  # It has no back end for the device, which stock will say.
        return False


def through_copy(tensor: Tensor, collective: Callable[[Tensor], Any], is_written: bool) -> Any:
    copy = tensor.detach().contiguous()
    work = collective(copy)
    if not is_written:
        return work

    def copy_back(future: Any) -> list[Tensor]:
        future.value()  # Raises if the collective failed.
        with torch.inference_mode(tensor.is_inference()):
            tensor.data.copy_(copy)
        return [tensor]

    return _CopiedBack(work, work.get_future().then(copy_back))


class _CopiedBack(dist.Work):
    """The collective's own work, but done only once the result is back in the caller's tensor."""

    def __init__(self, work: dist.Work, future: Any) -> None:
        super().__init__()
        self._work, self._future = work, future

    def wait(self, *args: Any, **kwargs: Any) -> bool:
        is_done = self._work.wait(*args, **kwargs)
        self._future.wait()
        return is_done

    def get_future(self) -> Any:
        return self._future

    def is_completed(self) -> bool:
        return self._future.done()

    def result(self) -> list[Tensor]:
        return self._future.wait()

    def is_success(self) -> bool:
        return self._work.is_success()

    def exception(self) -> Any:
        return self._work.exception()

    def synchronize(self) -> None:
        self._work.synchronize()
