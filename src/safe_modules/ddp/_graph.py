"""Watches the autograd graph on behalf of a DDP module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from safe_modules._runtime.functions import untraced


def next_node_number() -> int:
    return torch.autograd._get_sequence_nr()


def reaches(roots: Sequence[Any], numbers: range) -> bool:
    """Whether a backward pass from `roots` runs a node that was created while those numbers were given out."""
    stack = [root.grad_fn if isinstance(root, Tensor) else root.node for root in roots]
    seen = set()
    while stack:
        node = stack.pop()
        if node is None or node in seen or node._sequence_nr() < numbers.start:
            continue
        if node._sequence_nr() in numbers:
            return True
        seen.add(node)
        stack.extend(child for child, _ in node.next_functions)
    return False


class Arrivals:
    """Calls `on_arrival(index)` just before each parameter's gradient is accumulated, until `remove()`."""

    def __init__(self, parameters: Sequence[Tensor], on_arrival: Callable[[int], None]) -> None:
        method = weakref.WeakMethod(on_arrival)  # The parameters must not keep a discarded DDP's tracker alive.

        @untraced
        def hook(index: int, gradient: Tensor | None) -> None:
            if (call := method()) and _is_accumulating():
                call(index)

        self._hooked = []
        for index, parameter in enumerate(parameters):
            was_trainable = parameter.requires_grad  # A GAN may have frozen it for the moment.
            own_hook = unserializable_hook(functools.partial(hook, index))
            self._hooked.append((parameter, parameter.requires_grad_().register_hook(own_hook)))
            parameter.requires_grad_(was_trainable)

    def remove(self) -> None:
        for parameter, handle in self._hooked:
            handle.remove()
            if not parameter._backward_hooks:
                parameter._backward_hooks = None  # Else autograd would still enter Python for each, in every step.
        self._hooked = []

    __del__ = remove


def _is_accumulating() -> bool:
    """A parameter's hooks are also called by `torch.autograd.grad`, which accumulates nothing."""
    try:
        torch._C._will_engine_execute_node(torch._C._current_autograd_node())
    except RuntimeError:  # torch refuses the question for a leaf there, and only there.
        return False
    return True
