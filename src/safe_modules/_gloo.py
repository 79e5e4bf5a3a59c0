"""Runs one of gloo's in-place collectives on contiguous copies. gloo reads `numel` elements, whatever the strides."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor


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

    return torch._C._distributed_c10d._create_work_from_future(work.get_future().then(copy_back))  # type: ignore[attr-defined]
