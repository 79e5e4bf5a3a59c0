"""Follows each gradient from the backward passes that add to it to the step that uses it.

It looks at the values, not at calls of `zero_grad`, since there are many ways to clear or change a gradient.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from safe_modules._check.observer.models import Parameter
from safe_modules._check.records import Usage
from safe_modules._check.tensors import local

_SAMPLE_SIZE = 64


def sample(tensor: Tensor, size: int = _SAMPLE_SIZE) -> Tensor:
    values = local(tensor).flatten()
    # An odd stride, so as not to stay in one column.
    values = values[:: len(values) // size | 1][: 2 * size].cpu()
    return values.abs().double() if values.is_complex() else values.to(torch.float64, copy=True)


class Mark(NamedTuple):
    """Enough of a gradient to tell whether it has since been changed, or only scaled."""

    norm: float
    values: Tensor
    size: int

    @classmethod
    def of(cls, holder: Tensor) -> Mark | None:
        """`None` if the gradient is absent or zero."""
        if holder.grad is None:
            return None
        gradient = local(holder.grad)
        norm = float(torch.linalg.vector_norm(gradient, dtype=torch.promote_types(gradient.dtype, torch.float32)))
        return cls(norm, sample(gradient), gradient.numel()) if norm else None

    def equals(self, other: Mark) -> bool:
        return repr(self.norm) == repr(other.norm) and self.values.nan_to_num().equal(other.values.nan_to_num())

    def factor_from(self, earlier: Mark, rounding: float) -> float | None:
        factor = self.norm / earlier.norm
        if self.size != earlier.size or not math.isfinite(factor):
            return None
        gap = float(torch.linalg.vector_norm(self.values - factor * earlier.values))
        return factor if gap <= rounding * float(torch.linalg.vector_norm(self.values)) else None


@dataclass
class _Entry:
    since: int
    mark: Mark | None = None
    """As the last backward pass or step left it."""

    is_spent: bool = False
    is_touched: bool = False
    discarded: frozenset[int] = frozenset()


class Ledger:
    def __init__(self) -> None:
        self._entries = WeakIdKeyDictionary()

    def before_backward(self, holders: Iterable[Tensor], number: int) -> None:
        for holder in holders:
            entry = self._entries.setdefault(holder, _Entry(number))
            if (now := Mark.of(holder)) is None and entry.mark is not None:
                dropped = () if entry.is_spent else range(entry.since, number)
                self._entries[holder] = _Entry(number, discarded=entry.discarded.union(dropped))
            elif now is not None and (entry.mark is None or not now.equals(entry.mark)):
                entry.is_touched, entry.is_spent = True, False

    def after_backward(self, holders: Iterable[Tensor]) -> None:
        for holder in holders:
            if (entry := self._entries.get(holder)) is not None:
                entry.mark = Mark.of(holder)

    def read(self, parameters: Iterable[Parameter], usage: Usage) -> None:
        marks: dict[int, Mark | None] = {}
        single_numbers: dict[str, float] = {}
        for parameter in parameters:
            holder, name = parameter.holder, parameter.name
            if (entry := self._entries.get(holder)) is None:
                usage.edited.add(name)
                continue
            if id(holder) not in marks:
                marks[id(holder)] = Mark.of(holder)
            now, usage.since[name] = marks[id(holder)], entry.since
            usage.discarded |= entry.discarded
            if now is None:
                usage.wiped |= {name} if entry.mark and not entry.is_spent else set()
                continue
            factor = entry.mark and now.factor_from(entry.mark, 4 * torch.finfo(local(holder.grad).dtype).eps + 1e-4)
            if factor is None or entry.is_touched:
                usage.edited.add(name)
            elif parameter.weights.numel() == 1 and factor != 1:
                single_numbers[name] = factor
            elif entry.is_spent:
                usage.reused.add(name)
            elif parameter.weights.numel() > 1:
                usage.factors[name] = factor
        # Any change to one number is a factor, so it is a scaling only if a larger gradient had it too.
        for name, factor in single_numbers.items():
            if not any(math.isclose(factor, other, rel_tol=0.02) for other in usage.factors.values()):
                usage.edited.add(name)

    def after_step(self, holders: Iterable[Tensor], next_backward: int) -> None:
        for holder in holders:
            mark = Mark.of(holder)
            self._entries[holder] = _Entry(next_backward, mark, is_spent=mark is not None)
