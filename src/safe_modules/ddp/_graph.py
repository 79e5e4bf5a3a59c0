"""Watches the autograd graph on behalf of a DDP module."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from safe_modules.ddp._untraced import untraced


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
        def hook(index: int, _: Any) -> None:
            if call := method():
                call(index)

        self._handles = [
            _accumulator(parameter).register_prehook(functools.partial(hook, index))
            for index, parameter in enumerate(parameters)
        ]

    def remove(self) -> None:
        for handle in self._handles:
            handle.remove()


def _accumulator(parameter: Tensor) -> Any:
    """The node that the reducer hooks and keeps alive. A GAN may have frozen the parameter for the moment."""
    was_trainable = parameter.requires_grad
    with torch.inference_mode(False), torch.enable_grad():
        node = torch.autograd.graph.get_gradient_edge(parameter.requires_grad_()).node
    parameter.requires_grad_(was_trainable)
    return node
