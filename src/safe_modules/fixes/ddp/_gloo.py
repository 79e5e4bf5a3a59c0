"""Internal. Runs gloo's collectives in another way: on a contiguous copy, or a reduce-scatter as an all-reduce."""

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


def is_wrongly_summed(group: Any, outputs: list[Tensor], inputs: list[Any], op: Any) -> bool:
    """Each input is a tensor, or a list with a tensor for each rank. Wrong sizes are left for gloo to refuse."""
    if op is None or op == dist.ReduceOp.SUM or not outputs or len(outputs) != len(inputs):
        return False

    def fits(output: Tensor, input: Tensor | list[Tensor]) -> bool:
        if isinstance(input, Tensor):
            return input.numel() == output.numel() * group.size()
        return len(input) == group.size() and input[group.rank()].shape == output.shape

    return all(map(fits, outputs, inputs)) and is_on_gloo(group, outputs[0])


def reduce_scatter(group: Any, outputs: list[Tensor], inputs: list[Any], op: Any) -> Any:
    """gloo makes the same all-reduces itself, so a rank that lacks the fix does not hang. It has not every op."""
    is_mean = op == dist.ReduceOp.AVG
    factor = op.__getstate__()[1] if op == dist.ReduceOp.PREMUL_SUM else None  # FSDP2's own divisor comes as one.
    options: Any = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.SUM if is_mean or factor is not None else op
    works, own_chunks = [], []
    for output, input in zip(outputs, inputs, strict=True):
        pieces = input if isinstance(input, list) else [input]
        copies = [each.detach().clone(memory_format=torch.contiguous_format) for each in pieces]
        copies = copies if factor is None else [each.mul_(factor) for each in copies]
        works += [group.allreduce([each], options) for each in copies]
        by_rank = copies if isinstance(input, list) else copies[0].view(group.size(), *output.shape)
        own_chunks.append(by_rank[group.rank()])

    def copy_back(future: Any) -> list[Tensor]:
        for done in future.value():
            done.value()  # Raises if the collective failed.
        for output, own in zip(outputs, own_chunks, strict=True):
            with torch.inference_mode(output.is_inference()):
                output.data.copy_(own / group.size() if is_mean else own)
        return outputs

    return _CopiedBack(works[-1], torch.futures.collect_all([work.get_future() for work in works]).then(copy_back))
