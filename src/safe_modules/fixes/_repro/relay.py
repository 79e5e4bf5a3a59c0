"""A process group back end that follows NCCL's rules where NCCL cannot run: on one shared GPU, or a simulated one.

It copies each tensor to the host, lets gloo communicate, and copies the result back. gloo alone would not do. Given
CUDA tensors it lacks some collectives and crashes in DTensor's (pytorch#152645), and it accepts CPU tensors and
strided ones, which NCCL refuses. Ranks that disagree on a collective get an error here, where NCCL would hang or
corrupt data.

Python cannot subclass a back end, so the calls are caught on their way to it, as c10d's operators.
"""

from __future__ import annotations

import functools
import threading
import zlib
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from safe_modules.fixes.ddp._gloo import has_gaps

BACKEND = "relay"

_POINT_TO_POINT = ("send", "recv_")
# For these, gloo checks shapes and NCCL only the number of elements.
_BY_COUNT = (
    *("_allgather_base_", "allgather_into_tensor_coalesced_"),
    *("_reduce_scatter_base_", "reduce_scatter_tensor_coalesced_"),
)
_OTHERS = (
    *("allreduce_", "allreduce_coalesced_", "reduce_", "broadcast_", "barrier", "gather_", "scatter_"),
    *("allgather_", "reduce_scatter_", "alltoall_", "alltoall_base_"),
)
_c10d: Any = torch._C._distributed_c10d
_ON_CPU = torch._C.DispatchKeySet(torch._C.DispatchKey.CPU)
_relays: dict[Any, _Relay] = {}  # By the back end that torch sees.


class _Relay:
    def __init__(self, device: torch.device, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        self.device, self.collectives = device, 0
        self.gloo: Any = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.host_group: Any = dist.ProcessGroup(store, rank, size)
        self.host_group._register_backend(torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO, self.gloo)

    def run(self, name: str, op: Any, operands: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """`operands` are the tensors and lists of tensors, of which the first receives the result."""
        for tensor in tree_leaves(operands) if name != "barrier" else ():
            self._check(tensor)
        if name not in _POINT_TO_POINT:
            self._meet(name, operands, options)
        copies = tree_map_only(Tensor, lambda tensor: tensor.detach().to("cpu", copy=True), operands)
        if name in _BY_COUNT:
            copies = tree_map_only(Tensor, lambda tensor: tensor.view(-1), copies)
        returned = op.redispatch(_ON_CPU, *copies, self.host_group.boxed(), *options.values())
        on_host = dist.Work.unbox(returned[-1] if isinstance(returned, tuple) else returned)
        results = tree_leaves(operands[0])
        future: Any = torch.futures.Future()
        work = _c10d._create_work_from_future(future).boxed()
        if name == "send":  # Neighbours in a pipeline both send before they receive.
            threading.Thread(target=_finish_sending, args=(on_host, future, results), daemon=True).start()
            return work
        on_host.wait()
        for tensor, copy in zip(results, tree_leaves(copies[0]), strict=True):
            with torch.inference_mode(tensor.is_inference()):
                tensor.data.copy_(copy.view_as(tensor))  # A collective leaves the version counter alone.
        future.set_result(results)
        return (operands[0], work) if isinstance(returned, tuple) else work

    def _check(self, tensor: Tensor) -> None:
        if tensor.device != self.device:
            raise ValueError(f"This rank's group is on {self.device}, and was given a tensor on {tensor.device}")
        if tensor.is_sparse or has_gaps(tensor):
            raise ValueError("Tensors must be non-overlapping and dense")

    def _meet(self, name: str, operands: tuple[Any, ...], options: dict[str, Any]) -> None:
        """Compares what NCCL needs to be the same on every rank. Shapes are not part of that."""
        tensors = tree_leaves(operands[-1] if name == "gather_" else operands[0])
        is_uneven = name.startswith("alltoall") or name in ("barrier", "reduce_scatter_")
        sizes = [] if is_uneven else [(tensor.dtype, tensor.numel()) for tensor in tensors]
        call = f"{name}{sizes}, root {options.get('root_rank')}"
        extremes = torch.tensor([1, -1], device="cpu") * zlib.crc32(call.encode())
        self.collectives += 1  # NCCL counts one as it is enqueued.
        self.gloo.allreduce(extremes, dist.ReduceOp.MAX).wait()
        if extremes.sum():
            raise RuntimeError(f"NCCL would hang or corrupt data: this rank's {call} met another collective")


def _finish_sending(on_host: Any, future: Any, results: list[Tensor]) -> None:
    try:
        on_host.wait()
    finally:
        future.set_result(results)


def _relay_of(group: Any) -> _Relay | None:
    backends = (group._get_backend(device) for device in group._device_types)
    return next((_relays[backend] for backend in backends if backend in _relays), None)


def _intercept(name: str, op: Any, keys: Any, *args: Any) -> Any:
    parameters = op._schema.arguments
    at = [parameter.name for parameter in parameters].index("process_group")
    relay = _relay_of(dist.ProcessGroup.unbox(args[at]))
    if relay is None or all(tensor.is_cpu for tensor in tree_leaves(args[:at])):  # torch refuses the latter itself.
        return op.redispatch(keys.remove(torch._C.DispatchKey.BackendSelect), *args)
    options = {parameter.name: value for parameter, value in zip(parameters[at + 1 :], args[at + 1 :], strict=False)}
    return relay.run(name, op, args[:at], options)


@functools.cache
def register(device: torch.device) -> torch.library.Library:
    """Makes `BACKEND` available in this process, for good, with this rank's tensors on `device`."""

    def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
        relay = _Relay(device, store, rank, size, timeout)
        backend = _c10d._ProcessGroupWrapper(relay.gloo, relay.gloo)  # So that nobody takes it for gloo.
        _relays[backend] = relay
        return backend

    stock_count = _c10d.ProcessGroup._get_sequence_number_for_group

    def count(group: Any) -> int:
        """NCCL counts its collectives. torch does not ask a back end that it does not know."""
        relay = _relay_of(group)
        return relay.collectives if relay else stock_count(group)

    dist.Backend.register_backend(BACKEND, create, devices=[device.type])
    _c10d.ProcessGroup._get_sequence_number_for_group = count
    library = torch.library.Library("c10d", "IMPL")  # Its kernels last for as long as the cache holds it.
    for name in (*_POINT_TO_POINT, *_BY_COUNT, *_OTHERS):
        kernel = functools.partial(_intercept, name, getattr(torch.ops.c10d, name).default)
        library.impl(name, torch.compiler.disable(kernel), "BackendSelect", with_keyset=True)
    return library
