"""Keeps what the optimizer's first steps start from and end with, for a sample of the parameters."""

from __future__ import annotations

import collections
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from safe_modules._check import copying
from safe_modules._check import records as r
from safe_modules._check.observer import zero
from safe_modules._check.observer.models import Parameter, gradient_of, whole_size
from safe_modules._check.tensors import Store, leaves, local
from safe_modules._probes.models import is_dtensor, parameters_of

_FEWEST_ELEMENTS, _MOST_ELEMENTS, _SHARE_OF_ELEMENTS = 1 << 20, 1 << 26, 1 / 32
_LARGEST_SETTING = 1024
"""In elements. A larger tensor that an optimizer holds beside its state is no setting."""


class _Piece(NamedTuple):
    parameter: Parameter
    layout: r.Layout
    weights: Tensor
    """A view, which shows the step."""

    gradient: tuple[Tensor, r.Layout] | None


class UpdateCapture:
    def __init__(self, store: Store, parameters: list[Parameter], engine: Any) -> None:
        self._store, self._engine = store, engine
        self._by_holder: dict[int, list[Parameter]] = collections.defaultdict(list)
        trained = [each for each in parameters if each.holder.requires_grad]
        for parameter in (chosen := _sample(trained)):
            self._by_holder[id(parameter.holder)].append(parameter)
        limit = float(engine.gradient_clipping()) if engine is not None else None
        self.recording = r.StepRecording("", {}, is_whole=len(chosen) == len(trained), engines_limit=limit)

    def before(self, optimizer: Any, has_arguments: bool) -> None:
        """ZeRO calls it once for each part of its state."""
        kept: dict[str, Any] = {
            name: value for name, value in vars(optimizer).items() if name not in ("state", "param_groups", "step")
        } | {name: {} for name in vars(optimizer) if name.endswith("_hooks")}
        self.recording.optimizer = self._put((type(optimizer), kept))
        has_hooks = bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)
        for group in optimizer.param_groups:
            for holder, piece in self._pieces(group["params"]):
                state = optimizer.state.get(holder, {})
                is_fresh = not any(isinstance(each, Tensor) for _, each in leaves(state))
                self.recording.parameters[piece.parameter.name] = r.Stepped(
                    group=self._put({key: value for key, value in group.items() if key != "params"}),
                    own=self._put((_flags(piece.parameter.holder), state if is_fresh else {})),
                    device=str(piece.weights.device),
                    form="DTensor" if is_dtensor(holder) else "flat" * (holder.shape != piece.layout.shape),
                    before=r.Stored(self._store.put(piece.weights), piece.layout),
                    doubt="the step has a hook or an argument" * (has_hooks or has_arguments),
                )
        self.read_gradients(optimizer)

    def read_gradients(self, optimizer: Any, doubt: str = "") -> None:
        for stepped, piece in self._recorded(optimizer):
            stepped.doubt = stepped.doubt or doubt
            if any(each.is_partial() for each in getattr(piece.parameter.holder.grad, "placements", ())):
                stepped.doubt = "the ranks' gradients have yet to be added up"
            elif piece.gradient is not None:
                stepped.gradient = r.Stored(self._store.put(piece.gradient[0]), piece.gradient[1])

    def note_an_inner(self, optimizer: Any) -> None:
        for stepped, _ in self._recorded(optimizer):
            stepped.doubt = "one optimizer wraps another"

    def after(self, optimizer: Any) -> None:
        for stepped, piece in self._recorded(optimizer):
            stepped.after = r.Stored(self._store.put(piece.weights), piece.layout)

    def _recorded(self, optimizer: Any) -> Iterator[tuple[r.Stepped, _Piece]]:
        for _, piece in self._pieces(parameters_of(optimizer)):
            if (stepped := self.recording.parameters.get(piece.parameter.name)) is not None:
                yield stepped, piece

    def _pieces(self, holders: list[Tensor]) -> Iterator[tuple[Tensor, _Piece]]:
        for holder in (each for each in holders if each.grad is None or each.grad.layout == torch.strided):
            for each in self._by_holder.get(id(holder), ()):
                weights = each.weights if each.window is not None else local(holder)
                yield holder, _Piece(each, each.layout, weights, gradient_of(each))
            for fragment in zero.fragments(self._engine, holder) if self._engine is not None else ():
                for each in self._by_holder.get(id(fragment.parameter), ()):
                    layout = r.Layout(each.layout.shape, fragment.span, fragment.team)
                    gradient = None if holder.grad is None else (fragment.within(holder.grad), layout)
                    yield holder, _Piece(each, layout, fragment.within(holder), gradient)

    def _put(self, value: object) -> str:
        return self._store.put_bytes(copying.dumps(value, self._store, drops=_is_no_setting), "settings")


def has_stepped(optimizer: Any) -> bool:
    """In an earlier job, or to make its state."""
    values = (value for state in optimizer.state.values() for value in leaves(state))
    return any(local(each).any() if isinstance(each, Tensor) else key == "step" and each for key, each in values)


def _sample(parameters: list[Parameter]) -> list[Parameter]:
    """The same on every rank, with at least one matrix."""
    total = sum(map(whole_size, parameters))
    room = min(max(total * _SHARE_OF_ELEMENTS, _FEWEST_ELEMENTS), _MOST_ELEMENTS)
    matrices = [each for each in parameters if len(each.layout.shape) > 1]
    chosen = [min(matrices, key=whole_size)] if matrices else []
    for each in sorted(parameters, key=lambda each: zlib.crc32(each.name.encode())):
        if each not in chosen[:1] and whole_size(each) <= room:
            chosen.append(each)
            room -= whole_size(each)
    return chosen


def _flags(parameter: Tensor) -> dict[str, object]:
    """Such as the one by which Muon knows its matrices."""
    is_a_flag = (bool, int, float, str)
    return {key: each for key, each in vars(parameter).items() if type(each) in is_a_flag and not key.startswith("_")}


def _is_no_setting(value: object) -> bool:
    if isinstance(value, Tensor):
        return isinstance(value, nn.Parameter) or value.numel() > _LARGEST_SETTING
    return isinstance(value, nn.Module | torch.optim.Optimizer)
