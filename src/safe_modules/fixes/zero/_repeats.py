"""Lets a gradient reach ZeRO more than once in a backward pass, as it does under reentrant checkpointing.

ZeRO points a parameter's `.grad` into a bucket, or at its reduced share, so autograd must not add a second gradient to
it. A hook on the parameter steps in before that. ZeRO-3 can reduce a parameter twice, so its bucket goes out early.
ZeRO-2 cannot, so later gradients are summed apart, and go through a pass of their own when the first has ended.
"""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor
from torch.utils.hooks import unserializable_hook

from safe_modules._runtime.state import shadowed
from safe_modules.fixes.zero._gradient_buffers import at_micro_step, is_boundary


class Repeats:
    """Costs nothing until a backward has run inside another, without which no gradient comes twice."""

    def __init__(self, optimizer: Any, groups: list[list[Tensor]], on_repeat: Callable[[], None]) -> None:
        self._optimizer, self._groups, self._on_repeat = optimizer, groups, on_repeat
        self._is_watching = False

    def watch(self) -> None:
        if not self._is_watching:
            self._is_watching = True
            for number, group in enumerate(self._groups):
                for position in (position for position, each in enumerate(group) if each.requires_grad):
                    hook = functools.partial(_before_accumulation, weakref.ref(self), number, position)
                    group[position].register_hook(unserializable_hook(hook))

    def arrives(self, number: int, position: int) -> None:
        raise NotImplementedError


def _before_accumulation(reference: weakref.ref[Repeats], number: int, position: int, _: Tensor) -> None:
    if (repeats := reference()) is not None:
        repeats.arrives(number, position)


class Stage3(Repeats):
    def __init__(self, optimizer: Any, on_repeat: Callable[[], None]) -> None:
        super().__init__(optimizer, optimizer.fp16_groups, on_repeat)
        self.overwrites = not hasattr(optimizer, "_offload_boundary_param_ids")
        """Older releases overwrite a gradient's buffer throughout the first micro-step, and not only the first time."""
        self.written: set[int] = set()

    def arrives(self, number: int, position: int) -> None:
        parameter = self._groups[number][position]
        for dtype, bucket in self._optimizer.ipg_buckets.items() if parameter.grad is not None else ():
            if any(each is parameter for each in bucket.params):
                self._optimizer._DeepSpeedZeroOptimizer_Stage3__reduce_and_partition_ipg_grads(dtype)
                self._on_repeat()

    def partition(self, original: Callable[..., Any], parameters: list[Any], gradients: list[Tensor]) -> Any:
        """For the first micro-step of a release that overwrites."""
        again = [n for n, each in enumerate(parameters) if id(each) in self.written]
        self.written.update(map(id, parameters))
        if not again:
            return original(parameters, gradients)
        self._on_repeat()
        first = sorted(set(range(len(parameters))).difference(again))
        buffers = original([parameters[n] for n in first], [gradients[n] for n in first])
        with at_micro_step(self._optimizer, 1):
            return buffers + original([parameters[n] for n in again], [gradients[n] for n in again])


class Stage2(Repeats):
    def __init__(self, optimizer: Any, on_repeat: Callable[[], None]) -> None:
        super().__init__(optimizer, optimizer.bit16_groups, on_repeat)
        self._first: dict[int, Tensor | None] = {}
        """The `.grad` that ZeRO knows, while autograd works on another."""
        self._later: dict[int, tuple[Tensor, int, Tensor | None]] = {}

    def arrives(self, number: int, position: int) -> None:
        parameter = self._groups[number][position]
        if id(parameter) not in self._first and self._has_been_sent(parameter):
            self._first[id(parameter)] = parameter.grad
            parameter.grad = self._later.setdefault(id(parameter), (parameter, number, None))[2]

    def _has_been_sent(self, parameter: Tensor) -> bool:
        optimizer = self._optimizer
        key = optimizer.get_param_id(parameter)
        waiting = (entry[-1] for bucket in optimizer.ipg_buckets.values() for entry in bucket.params)
        return optimizer.params_already_reduced[key] or (parameter.grad is not None and key in waiting)

    def put_aside(self, parameter: Tensor) -> bool:
        """Returns whether the gradient that autograd has just produced is a later one."""
        if id(parameter) not in self._first:
            return False
        self._later[id(parameter)] = parameter, self._later[id(parameter)][1], parameter.grad
        parameter.grad = self._first.pop(id(parameter))
        return True

    def finish(self, epilogue: Callable[[], None]) -> None:
        for key in list(self._first):  # `autograd.grad` runs the hook, and accumulates nothing.
            self.put_aside(self._later[key][0])
        later, self._later = [entry for entry in self._later.values() if entry[2] is not None], {}
        with self._keeping_the_sum() if later else contextlib.nullcontext():
            epilogue()
        if later:
            self._on_repeat()
            with self._adding_to_offloaded():
                while later:
                    parameter, number, gradient = later.pop(0)
                    parameter.grad = gradient
                    self._optimizer.process_gradients(parameter, number)
                epilogue()

    def _keeping_the_sum(self) -> contextlib.AbstractContextManager[None]:
        """A step's last epilogue may let go of its sum, which a second one would start again. So only that is last."""
        optimizer = self._optimizer
        if optimizer.cpu_offload or not hasattr(optimizer, "all_grad_tensors"):
            return contextlib.nullcontext()
        is_method = callable(optimizer.is_gradient_accumulation_boundary)
        return shadowed(optimizer, "is_gradient_accumulation_boundary", (lambda: False) if is_method else False)

    @contextlib.contextmanager
    def _adding_to_offloaded(self) -> Iterator[None]:
        """In a step's last micro-batch, older releases overwrite the gradient that they have handed to the host."""
        optimizer = self._optimizer
        if (
            not optimizer.cpu_offload
            or hasattr(optimizer, "_offload_accumulated_param_ids")
            or not is_boundary(optimizer)
        ):
            yield
            return
        hand_over = optimizer.copy_grads_in_partition

        def add_and_hand_over(parameter: Any, *args: Any, **kwargs: Any) -> None:
            group, source, destination, size = optimizer.grad_position[optimizer.get_param_id(parameter)]
            earlier = optimizer.single_partition_of_fp32_groups[group].grad.narrow(0, destination, size)
            parameter.grad.view(-1).narrow(0, source, size).add_(earlier.to(parameter.grad))
            with at_micro_step(optimizer, 0):
                hand_over(parameter, *args, **kwargs)

        with shadowed(optimizer, "copy_grads_in_partition", add_and_hand_over):
            yield
