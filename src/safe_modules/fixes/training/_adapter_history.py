"""Recomputes a checkpointed block with the peft adapters that its forward pass ran with."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, WeakSet

import torch


class _Selection(NamedTuple):
    active: Any
    is_disabled: bool
    trainable: list[tuple[Any, bool]]

    @classmethod
    def of(cls, layer: Any) -> _Selection:
        return cls(*_switches(layer), [(parameter, parameter.requires_grad) for parameter in layer.parameters()])

    def apply(self, layer: Any) -> None:
        layer._active_adapter, layer._disable_adapters = self.active, self.is_disabled
        for parameter, requires_grad in self.trainable:
            parameter.requires_grad_(requires_grad)


def _switches(layer: Any) -> tuple[list[str], bool]:
    active = layer._active_adapter
    return [active] if isinstance(active, str) else list(active), layer._disable_adapters


class _Era:
    """Shared by the blocks that ran between two switches. It lives as long as one of them may be recomputed."""

    def __init__(self) -> None:
        self.before_switch: WeakKeyDictionary[Any, _Selection] = WeakKeyDictionary()


_eras: WeakSet[_Era] = WeakSet()


def note_switch(layer: Any) -> None:
    for era in _eras:
        if layer not in era.before_switch:
            era.before_switch[layer] = _Selection.of(layer)


def as_it_runs_now(
    function: Callable[..., Any], on_repair: Callable[[], None], *, is_reentrant: bool
) -> Callable[..., Any]:
    held = [next((era for era in _eras if not era.before_switch), None) or _Era()]
    _eras.add(held[0])

    def recompute(*args: Any, **kwargs: Any) -> Any:
        if not held:
            return function(*args, **kwargs)
        # A reentrant block's node outlives its backward for as long as the script holds the loss, as in a running sum.
        is_last = is_reentrant and not torch._C._autograd._get_current_graph_task_keep_graph()
        era = held.pop() if is_last else held[0]
        switched = {layer: then for layer, then in era.before_switch.items() if _switches(layer) != then[:2]}
        present = {layer: _Selection.of(layer) for layer in switched}
        for layer, then in switched.items():
            then.apply(layer)
        own_switches = _Era()  # A block that selects its own adapter was right, and keeps its effect.
        if switched:
            _eras.add(own_switches)
        try:
            return function(*args, **kwargs)
        finally:
            _eras.discard(own_switches)
            for layer in present.keys() - set(own_switches.before_switch):
                present[layer].apply(layer)
            if switched and not own_switches.before_switch:
                on_repair()

    return recompute
