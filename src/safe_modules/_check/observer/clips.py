"""Reads the gradients' norms on both sides of each clip, and whether a loss scaler had unscaled them."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from safe_modules._check import records as r
from safe_modules._check.observer.models import Parameter, gradient_of
from safe_modules._probes.models import is_dtensor, parameters_of

Looking = Callable[[], contextlib.AbstractContextManager[None]]


class Clips:
    def __init__(self, looking: Looking, survey: Callable[[], list[Parameter]]) -> None:
        self._looking, self._survey = looking, survey
        self._made: list[tuple[r.Clip, set[int]]] = []
        self._unscaled: set[int] = set()

    @contextlib.contextmanager
    def clipping(self, holders: list[Tensor], limit: Any, line: str) -> Iterator[None]:
        clip, ids, parameters = None, set(map(id, holders)), []
        with self._looking():
            parameters = [each for each in self._survey() if id(each.holder) in ids]
            if all(map(_has_a_share, parameters)):
                clip = r.Clip(line, float(limit), _squares(parameters))
                known = {id(each.holder) for each in parameters}
                clip.is_whole = all(id(each) in known or each.grad is None for each in holders)
        yield
        with self._looking():
            if clip is not None:
                clip.after = _squares(parameters)
                self._made.append((clip, ids))

    def unscales(self, scaler: Any, optimizer: Any) -> None:
        """A scaler does that once for each optimizer in a step, at the latest as it steps."""
        if id(optimizer) not in self._unscaled and scaler.is_enabled():
            self._unscaled.add(id(optimizer))
            held = set(map(id, parameters_of(optimizer)))
            for clip, ids in self._made:
                clip.loss_scale = scaler.get_scale() if ids & held else clip.loss_scale

    def scaler_updates(self) -> None:
        self._unscaled.clear()
        self._made.clear()

    def take(self) -> list[r.Clip]:
        made, self._made = self._made, []
        return [clip for clip, _ in made]


def _has_a_share(parameter: Parameter) -> bool:
    """Not so if the ranks' gradients have yet to be added up."""
    gradient: Any = parameter.holder.grad
    if is_dtensor(gradient):
        return gradient.placements == parameter.holder.placements  # type: ignore[attr-defined]
    return gradient is None or not parameter.weights.numel() or gradient_of(parameter) is not None


def _squares(parameters: list[Parameter]) -> dict[str, float]:
    found = ((each.name, gradient_of(each)) for each in parameters)
    wide = ((name, share[0].to(torch.promote_types(share[0].dtype, torch.float32))) for name, share in found if share)
    return {name: float(torch.linalg.vector_norm(values)) ** 2 for name, values in wide}
