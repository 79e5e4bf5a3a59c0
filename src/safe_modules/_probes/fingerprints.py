"""Reads tensors where they lie, with no copy of them, and brings the results to the host without waiting."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from safe_modules._probes.models import is_dtensor

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_FLOATS = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_NOT_EAGER = ("meta", "xla", "lazy", "hpu", "mps")
"""An operation of ours would enter their graphs, or has no event to follow it."""


def may_look() -> bool:
    """Not while anything records or replaces operations: a graph's capture, a tracer, fake tensors, `vmap`."""
    return not (
        torch._C._len_torch_dispatch_stack()
        or torch._C._get_tracing_state()
        or torch._C._functorch.peek_interpreter_stack() is not None
        or is_capturing()
    )


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


@contextlib.contextmanager
def looking() -> Iterator[None]:
    """None of the script's modes or subclasses sees our operations, or changes them."""
    with torch.no_grad(), torch._C.DisableTorchFunction(), torch._C._DisableAutocast():
        yield


def plain_values(tensor: Any) -> Tensor | None:
    """This rank's floating-point values. `None` if it has none that can be read as they lie, as when they are freed."""
    tensor = tensor._local_tensor if is_dtensor(tensor) else tensor
    if not isinstance(tensor, Tensor) or type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None
    if torch.nn.parameter.is_lazy(tensor):
        return None
    if tensor.layout != torch.strided or tensor.is_nested or tensor.device.type in _NOT_EAGER or not tensor.numel():
        return None
    values = tensor.detach()
    values = torch.view_as_real(values) if values.is_complex() and not values.is_conj() else values
    return values if values.dtype in _FLOATS and values.untyped_storage().nbytes() else None


def fingerprint(values: Tensor) -> Tensor:
    """The sum of the bits as integers, which wraps around. It is exact in any order, so one flipped bit shows."""
    integers = _INTEGERS[values.element_size()]
    return values.view(integers).sum(dtype=integers)  # A wider type would make torch copy the tensor.


def largest(values: Tensor) -> Tensor:
    """NaN if any value is."""
    return values.amax()


def some_values(values: Tensor, count: int) -> Tensor:
    """Spread over all rows and columns, where that takes no copy."""
    line = values.view(-1) if values.is_contiguous() else values[(0,) * (values.dim() - 1)]
    return line[:: len(line) // count | 1][:count]


class Download:
    """Small tensors on their way to the host. Only a thread that launches work on the device may ask for them."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        by_kind = collections.defaultdict(list)
        for tensor in tensors:
            by_kind[tensor.device, tensor.dtype].append(tensor.reshape(-1))
        self._layout = [((each.device, each.dtype), each.numel()) for each in tensors]
        self._parts = {kind: torch.cat(own).to("cpu", non_blocking=True) for kind, own in by_kind.items()}
        devices = {device for device, _ in by_kind if device.type != "cpu"}
        self._events = [torch.get_device_module(each).current_stream(each).record_event() for each in devices]

    def result(self) -> list[Any] | None:
        """All their values in a row, or `None` until they have arrived."""
        if not all(event.query() for event in self._events):
            return None
        values = {kind: iter(part.tolist()) for kind, part in self._parts.items()}
        return [next(values[kind]) for kind, size in self._layout for _ in range(size)]


class Downloads:
    """Those that are under way, each with what is to be done with its values."""

    def __init__(self) -> None:
        self._queue: collections.deque[tuple[list[Download], Callable[..., None]]] = collections.deque()

    def add(self, use: Callable[..., None], *downloads: Download) -> None:
        self._queue.append((list(downloads), use))

    def collect(self) -> None:
        """In order, as far as they have arrived."""
        while self._queue:
            try:
                downloads, use = oldest = self._queue.popleft()
            except IndexError:  # Another thread trains too.
                return
            if None in (results := [each.result() for each in downloads]):
                return self._queue.appendleft(oldest)
            use(*results)
