"""Keeps what a replay needs of the first steps, within a budget."""

from __future__ import annotations

import contextlib
import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from safe_modules._check import copying
from safe_modules._check import records as r
from safe_modules._check.observer import models, steps
from safe_modules._check.observer.channel import Channel
from safe_modules._check.observer.graph import Region, Tap
from safe_modules._check.observer.models import Parameter, Slot
from safe_modules._check.tensors import LOW_PRECISION, Store, local, sketch, tensors_in
from safe_modules._probes.models import DDP, ENGINE, is_a

_SMALLEST_BUDGET = 1 << 28
_BUDGET_OVER_WEIGHTS = 2.95


class Capture:
    def __init__(self, channel: Channel, tally: str = "tally", copies: float = _BUDGET_OVER_WEIGHTS) -> None:
        """It may keep as much as so many `copies` of the weights."""
        self._channel, self._memory, self._copies = channel, channel.orders.replay_bytes or 0, copies
        self._folder = Path(channel.orders.store_in or channel.folder)
        self.store = Store(self._folder, channel.folder / tally)
        self._regions: list[Region] = []
        self._loss_positions: dict[int, int] = {}
        self._weight_bytes = 0
        self.doubt = ""
        """About all of the next backward pass."""

    def before_call(self, invocation: copying.Invocation, own: dict[Slot, Parameter], ignored: set[int]) -> r.Recording:
        parameters = models.distinct(own)
        self._weight_bytes = max(self._weight_bytes, sum(_bytes(each) for each in parameters))
        self._require_room(parameters, invocation.device)
        self.store.limit = self._budget()
        weights = {each.name: r.Stored(self.store.put(each.weights), each.layout) for each in parameters}
        key = self.store.put_bytes(copying.dumps(invocation, self.store, own), "call")
        doubts = {each.name: doubt for each in parameters if (doubt := _doubt(each, ignored))}
        casts = any(each.compute_dtype in LOW_PRECISION for each in parameters)
        if rounds := _rounds_products(invocation):
            self._channel.note("half precision")
        has_count, is_gathered = invocation.kwargs.get(r.COUNT) is not None, any(x.is_gathered for x in parameters)
        return r.Recording(key, weights, casts, has_count, doubts, rounds, begins_gathered=is_gathered)

    def keep_outputs(self, recording: r.Recording, result: Any) -> None:
        """Of a call that has no graph."""
        for position, (_, tensor) in enumerate(tensors_in(result)):
            if (values := local(tensor)).is_floating_point():
                recording.outputs[position] = tuple(values.shape), sketch(values, tuple(values.shape))

    def after_call(self, recording: r.Recording, index: int, numbers: range, result: Any) -> None:
        region = Region(index, numbers, {}, set(recording.weights))
        for position, (name, tensor) in enumerate(tensors_in(result)):
            if (node := tensor.grad_fn) is not None:
                region.outputs.setdefault((node._sequence_nr(), tensor.output_nr), position)
                values = local(tensor)
                recording.outputs[position] = tuple(values.shape), sketch(values, tuple(values.shape))
                if name == "loss" and values.numel() == 1:
                    self._loss_positions[index] = position
        self._regions.append(region)

    @contextlib.contextmanager
    def listening(
        self, roots: Sequence[Tensor], gradients: Sequence[Tensor | None], parameters: list[Parameter]
    ) -> Iterator[Tap]:
        names: dict[int, list[str]] = {}
        for each in parameters:
            for key in {id(each.holder), id(each.stand_in)}:
                names.setdefault(key, []).append(each.name)
        with (tap := Tap(self._regions, names)).listening(roots, gradients):
            yield tap

    def after_backward(self, record: r.Backward, tap: Tap, parameters: list[Parameter]) -> None:
        for call, outputs in tap.received.items():
            record.output_gradients[call] = {position: self.store.put(each) for position, each in outputs.items()}
            if outputs.keys() == {self._loss_positions.get(call)}:
                record.loss_weights[call] = float(outputs[self._loss_positions[call]])
        record.doubts = tap.doubts | ({None: self.doubt} if self.doubt else {})
        if tap.low_precision:
            self._channel.note("half precision")
        record.low_precision, record.has_own_backward, self.doubt = tap.low_precision, tap.has_own_backward, ""
        outside_engines = (each for each in parameters if not is_a(each.wrapper, ENGINE))
        record.gradients = steps.shares(outside_engines)

    def _require_room(self, parameters: list[Parameter], device: torch.device) -> None:
        """A replay holds the weights in float32 beside the stored ones, and needs about as much for activations."""
        needed = 8 * sum(map(models.whole_size, parameters))
        needed, memory = needed + self._weight_bytes, self._memory
        if device.type == "cuda":
            memory = min(memory, torch.cuda.get_device_properties(device).total_memory)
        if needed > memory:
            raise MemoryError(
                f"one process would need {_size(needed)} of memory for the model, and has {_size(memory)}"
            )
        if not self._regions and (free := shutil.disk_usage(self._folder).free) < self._budget():
            raise MemoryError(
                f"a replay needs {_size(self._budget())} in the temporary folder, which has {_size(free)}"
            )

    def _budget(self) -> float:
        return max(self._copies * self._weight_bytes, _SMALLEST_BUDGET)


def _rounds_products(invocation: copying.Invocation) -> bool:
    """cuDNN takes TF32 by default, and with `benchmark` any algorithm."""
    uses_cudnn = (isinstance(each, nn.RNNBase) or "Conv" in type(each).__name__ for each in invocation.model.modules())
    is_on_cuda = invocation.device.type == "cuda"
    try:
        return torch.get_float32_matmul_precision() != "highest" or (is_on_cuda and any(uses_cudnn))
    except RuntimeError:  # The script has used the newer `fp32_precision`.
        return True


def _doubt(parameter: Parameter, ignored: set[int]) -> str:
    holder = parameter.holder
    hooks = [*(holder._backward_hooks or {}).values(), *(holder._post_accumulate_grad_hooks or {}).values()]
    if not all(map(copying.is_a_parallel_librarys, hooks)):
        return "it has a gradient hook"
    if id(holder) in ignored:
        return "FSDP is told to ignore it"
    if is_a(parameter.wrapper, DDP) and parameter.wrapper._comm_hooks:
        return "DDP has a communication hook"
    return ""


def _bytes(parameter: Parameter) -> int:
    return models.whole_size(parameter) * parameter.weights.element_size()


def _size(count: float) -> str:
    return f"{count / 1e9:.3g} GB"
