"""The parameters that sharding has put others in place of, for as long as something still holds them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.utils.weak import WeakIdKeyDictionary

_modules: Any = WeakIdKeyDictionary()


def note(parameters: Iterable[Tensor], module: nn.Module) -> None:
    for parameter in parameters:
        _modules[parameter] = weakref.ref(module)


def idle_among(parameters: list[Tensor]) -> list[Tensor]:
    """Those that have been replaced and have no gradient, while the module that they were in has some."""
    replaced = {id(parameter): reference() for parameter, reference in list(_modules.items())}
    idle = [each for each in parameters if each.grad is None and replaced.get(id(each)) is not None]
    modules = {replaced[id(each)] for each in idle}
    trained = {module for module in modules if any(each.grad is not None for each in module.parameters())}
    return [each for each in idle if replaced[id(each)] in trained]


def any_is_alive() -> bool:
    return bool(_modules)
