"""The parameters that sharding has put others in place of, for as long as something still holds them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from safe_modules._runtime.state import CopiedSlot


class _Mark:
    """It lies on the parameter, since `swap_tensors` refuses one to which there is a weak reference."""

    def __init__(self, module: nn.Module) -> None:
        self.module = weakref.ref(module)

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


_marks: CopiedSlot[_Mark] = CopiedSlot("replaced")
_alive: weakref.WeakSet[_Mark] = weakref.WeakSet()


def note(parameters: Iterable[Tensor], module: nn.Module) -> None:
    mark = _Mark(module)
    _alive.add(mark)
    for parameter in parameters:
        _marks.set(parameter, mark)


def idle_among(parameters: list[Tensor]) -> list[Tensor]:
    """Those that have been replaced and have no gradient, while the module that they were in has some."""
    idle = [(each, mark.module()) for each in parameters if each.grad is None and (mark := _marks.get(each))]
    modules = {module for _, module in idle if module is not None}
    trained = {module for module in modules if any(each.grad is not None for each in module.parameters())}
    return [each for each, module in idle if module in trained]


def any_is_alive() -> bool:
    return bool(_alive)
