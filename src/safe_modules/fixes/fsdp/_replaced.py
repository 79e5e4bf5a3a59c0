"""The parameters that sharding has put others in place of, for as long as something still holds them."""

from __future__ import annotations

import weakref
from collections.abc import Iterable

from torch import Tensor, nn

from safe_modules._runtime.state import Slot

# By a parameter's storage, and then by its id: `swap_tensors` refuses a tensor to which there is a weak reference.
_modules: Slot[dict[int, weakref.ref[nn.Module]]] = Slot("replaced")


def note(parameters: Iterable[Tensor], module: nn.Module) -> None:
    for parameter in parameters:
        if (storage := _storage_of(parameter)) is not None:
            _modules.ensure(storage, dict)[id(parameter)] = weakref.ref(module)


def idle_among(parameters: list[Tensor]) -> list[Tensor]:
    """Those that have been replaced and have no gradient, while the module that they were in has some."""
    idle = [(each, _former_module(each)) for each in parameters if each.grad is None]
    modules = {module for _, module in idle if module is not None}
    trained = {module for module in modules if any(each.grad is not None for each in module.parameters())}
    return [each for each, module in idle if module in trained]


def any_is_alive() -> bool:
    return not _modules.is_empty()


def _former_module(parameter: Tensor) -> nn.Module | None:
    reference = (_modules.get(_storage_of(parameter)) or {}).get(id(parameter))
    return None if reference is None else reference()


def _storage_of(parameter: Tensor) -> object:
    try:
        return parameter.untyped_storage()
    except (RuntimeError, ValueError):  # It is sparse, or has not been initialized.
        return None
