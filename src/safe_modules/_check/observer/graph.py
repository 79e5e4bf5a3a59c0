"""Finds, in one backward pass, what the loss sends to each recorded call, and which parameters it reaches otherwise.

Nothing is added to the graph. Autograd numbers its nodes as it makes them, so a call is a range of numbers, and what
it receives is whatever crosses into that range.
"""

from __future__ import annotations

import bisect
import contextlib
import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from safe_modules._check.tensors import LOW_PRECISION, local
from safe_modules._runtime import events

OUTSIDE = "the loss reaches it other than through a model's outputs"


@dataclass
class Region:
    call: int
    numbers: range
    outputs: dict[tuple[int, int], int]
    """By a node's number and which of its results it is: the output's position."""

    names: set[str]
    """The parameters of the model that was called."""


class Tap:
    def __init__(self, regions: Sequence[Region], names: dict[int, list[str]]) -> None:
        """`names` has the parameters by the id of each tensor that gets their gradient."""
        self._regions, self._starts, self._names = regions, [each.numbers.start for each in regions], names
        self.received: dict[int, dict[int, Tensor]] = {}
        self.doubts: dict[str | None, str] = {}
        self.low_precision, self.has_own_backward = "", False

    @contextlib.contextmanager
    def listening(self, roots: Sequence[Any], gradients: Sequence[Tensor | None]) -> Iterator[None]:
        pending: list[tuple[Any, bool]] = []
        for root, gradient in zip(roots, gradients, strict=True):
            node = root.grad_fn if isinstance(root, Tensor) else root.node  # A pipeline's stage may give an edge.
            if place := self._cross(None, False, node, root.output_nr, pending):
                self._receive(place, _ones_for(root) if gradient is None else gradient)
        seen: set[tuple[Any, bool]] = set()
        with contextlib.ExitStack() as hooks:
            while pending:
                if (visit := pending.pop()) in seen:
                    continue
                node, is_leak = visit
                is_new = (node, not is_leak) not in seen
                seen.add(visit)
                owner = self._owner(node)
                self._inspect(node, is_unrecorded=is_leak or owner is None)
                places = [self._cross(owner, is_leak, to, result, pending) for to, result in node.next_functions]
                if is_new and any(places):
                    hooks.callback(node.register_hook(functools.partial(self._hear, places)).remove)
            seen.clear()
            yield

    def _cross(
        self, owner: Region | None, is_leak: bool, node: Any, result: int, pending: list[tuple[Any, bool]]
    ) -> tuple[int, int] | None:
        """Follow one edge. Returns the call and the output, if it leads into one."""
        if node is None:
            return None
        if (leaf := _leaf_of(node)) is not None:
            self._reach(leaf, None if is_leak else owner)
            return None
        if (target := self._owner(node)) is None or target is owner:
            pending.append((node, is_leak and target is not None))
            return None
        output = target.outputs.get((node._sequence_nr(), result))
        pending.append((node, output is None))
        return None if output is None else (target.call, output)

    def _reach(self, leaf: Tensor, through: Region | None) -> None:
        for name in self._names.get(id(leaf), ()):
            if through is None or name not in through.names:
                self.doubts[name] = OUTSIDE

    def _owner(self, node: Any) -> Region | None:
        position = bisect.bisect_right(self._starts, number := node._sequence_nr()) - 1
        return self._regions[position] if position >= 0 and number in self._regions[position].numbers else None

    def _inspect(self, node: Any, is_unrecorded: bool) -> None:
        if is_unrecorded and "Checkpoint" in node.name():
            self.doubts[None] = "part of a model runs outside the calls that were recorded"
        if (
            code := getattr(getattr(getattr(node, "_forward_cls", None), "backward", None), "__code__", None)
        ) is not None:
            self.has_own_backward |= not is_unrecorded and events.is_users(code.co_filename)
        for metadata in () if self.low_precision else node._input_metadata:
            if metadata.dtype in LOW_PRECISION:
                self.low_precision = str(metadata.dtype).removeprefix("torch.")

    def _hear(self, places: list[tuple[int, int] | None], gradients: Sequence[Tensor | None], _: object) -> None:
        for place, gradient in zip(places, gradients, strict=True):
            if place is not None and gradient is not None:
                self._receive(place, gradient)

    def _receive(self, place: tuple[int, int], gradient: Tensor) -> None:
        outputs, values = self.received.setdefault(place[0], {}), local(gradient).to("cpu", copy=True)
        outputs[place[1]] = values + outputs[place[1]] if place[1] in outputs else values


def _ones_for(root: Any) -> Tensor:
    return torch.ones_like(local(root)) if isinstance(root, Tensor) else torch.ones((), device="cpu")


def _leaf_of(node: Any) -> Tensor | None:
    """Autocast casts a weight once, and later calls in the same region use that node too."""
    if node.name() == "ToCopyBackward0":
        node = node.next_functions[0][0]
    return getattr(node, "variable", None) if node is not None and node.name().endswith("AccumulateGrad") else None
