"""Sums a gradient of which each rank has a part, unless the script does so itself.

A sum that the script has already made shows in the ranks' values, which then agree. One that it makes after ours shows
at its all-reduce, whose input holds our total. That input is then zeroed on all ranks but one, so the total counts
once, and all later sums are left to the script.
"""

from __future__ import annotations

import threading
import weakref
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from safe_modules.nn._tp.exchange import Team

_WATCHED_STEPS = 3
"""Looking into an all-reduce waits for the device, so it ends after these. The first may be a trial with no sum."""
_SAMPLE_SIZE = 16
_MOST_OFFSETS = 1 << 24

_totals: weakref.WeakKeyDictionary[PartialGradient, _Sample] = weakref.WeakKeyDictionary()
"""Those that have been summed since the last forward."""
_own = threading.local()


class PartialGradient:
    def __init__(self, team: Team, surely_partial: bool = False) -> None:
        self._team = team
        self.is_ours_to_sum: bool | None = True if surely_partial else None
        self._steps_to_watch = 0 if surely_partial else _WATCHED_STEPS

    @property
    def is_watched(self) -> bool:
        return self._steps_to_watch > 0 and self.is_ours_to_sum is not False

    def step_has_passed(self) -> None:
        if self.is_ours_to_sum:  # A run in float16 begins with steps that overflow, and show nothing.
            self._steps_to_watch -= 1

    def total_of(self, gradient: Tensor, accumulated: Tensor | None = None) -> Tensor | None:
        """`None` if the script has summed it, as the first few gradients that are finite and not zero show.

        Until then it is summed, since zeros stay zeros, and an overflow must reach every rank.
        """
        if self.is_watched:
            # A later average over the replicas may round differently for each rank of the team.
            differs = differs_between_ranks(gradient, self._team, _tolerance(gradient.numel()))
            self.is_ours_to_sum = self.is_ours_to_sum if differs is None else differs
        if self.is_ours_to_sum is False:
            return None
        total = self.sum_of(gradient)
        if self.is_watched and total.numel():
            _totals[self] = _Sample.of(total.detach() if accumulated is None else total.detach() + accumulated.detach())
        return total

    def sum_of(self, part: Tensor) -> Tensor:
        total = _within_reach(part, self._team).clone(memory_format=torch.contiguous_format)
        _own.is_summing = True
        try:
            dist.all_reduce(total, group=self._team.group)
        finally:
            _own.is_summing = False
        return total.to(part.device)

    def hand_over(self, sample: _Sample, group: dist.ProcessGroup, tensor: Tensor) -> None:
        if not set(dist.get_process_group_ranks(self._team.group)) <= set(dist.get_process_group_ranks(group)):
            return
        if (found := sample.find_in(tensor.detach().view(-1))) is not None:
            if self._team.rank:
                found.zero_()
            self.is_ours_to_sum = False
            del _totals[self]


class _Sample(NamedTuple):
    """A run of a gradient's values, by which it is known again in a flat buffer, in another dtype, and rescaled."""

    values: Tensor
    start: int
    whole_size: int

    @classmethod
    def of(cls, gradient: Tensor) -> _Sample:
        flat = gradient.flatten()
        start = max(0, min(int(flat.abs().argmax()), len(flat) - _SAMPLE_SIZE))
        return cls(flat[start : start + _SAMPLE_SIZE].to("cpu", torch.float64, copy=True), start, len(flat))

    def find_in(self, buffer: Tensor) -> Tensor | None:
        offsets, values = len(buffer) - self.whole_size + 1, self.values
        if not 0 < offsets <= _MOST_OFFSETS or not values.any() or not values.isfinite().all():
            return None
        columns = [buffer[self.start + index :][:offsets] for index in range(len(values))]
        largest = int(values.abs().argmax())
        pivot, evidence = columns[largest].float(), int(values.count_nonzero())
        fits = pivot != 0 if evidence >= 4 else pivot == float(values[largest])
        tolerance = _tolerance(evidence)
        for column, ratio in zip(columns, (values / values[largest]).tolist(), strict=True):
            fits &= (column - pivot * ratio).abs() <= pivot.abs() * abs(ratio * tolerance)
        return next((buffer[offset:][: self.whole_size] for offset in fits.nonzero().flatten().tolist()), None)


def before_all_reduce(group: dist.ProcessGroup, tensors: Any, options: Any = dist.ReduceOp.SUM) -> None:
    if not _totals or getattr(_own, "is_summing", False) or getattr(options, "reduceOp", options) != dist.ReduceOp.SUM:
        return
    for tensor in tensors if isinstance(tensors, list) else [tensors]:
        if type(tensor) is Tensor and tensor.is_floating_point() and not tensor.is_sparse and tensor.is_contiguous():
            for gradient, sample in list(_totals.items()):
                gradient.hand_over(sample, group, tensor)


def forward_begins() -> None:
    """A script sums its gradients before its next forward, whose own all-reduces then need no search."""
    if not torch.compiler.is_compiling() and _totals and torch._C._current_graph_task_id() == -1:
        _totals.clear()


def differs_between_ranks(tensor: Tensor, team: Team, tolerance: float = 0.0) -> bool | None:
    """`None` if zeros or overflow hide the answer."""
    tensor = _within_reach(tensor.detach(), team).contiguous()
    everyones = [tensor.new_empty(tensor.shape) for _ in range(team.size)]
    dist.all_gather(everyones, tensor, group=team.group)
    stacked = torch.stack(everyones)
    if not stacked.isfinite().all() or not stacked.any():
        return None
    return bool((stacked - stacked[0]).abs().max() > tolerance * stacked.abs().max())


def _tolerance(values: int) -> float:
    """The fewer the values, the more closely they must fit to rule out chance."""
    return 2e-2 if values >= 8 else 1e-5


def _within_reach(tensor: Tensor, team: Team) -> Tensor:
    """FSDP's offloading leaves a gradient on the CPU, which NCCL refuses."""
    return tensor.to(dist.distributed_c10d._get_object_coll_device(team.group)) if tensor.is_cpu else tensor
