"""The weights that a step updates on this rank, with their names and the groups that hold copies of them."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from safe_modules._probes import models
from safe_modules._probes.fingerprints import plain_values
from safe_modules._runtime.state import Slot
from safe_modules.fixes.watch import _progress

_models: Slot[bool] = Slot("models")
_fsdp1_units: Slot[bool] = Slot("FSDP1 units")
_prefixes: Slot[str] = Slot("prefixes")
generation = 0
"""Changes when a model is added."""


class Weight(NamedTuple):
    name: str
    values: Tensor


def note_model(module: nn.Module) -> None:
    """An optimizer knows no names."""
    global generation
    _models.set(module, True)
    if models.is_a(module, models.FSDP1):
        _fsdp1_units.set(module, True)
    if "_modules" in vars(module):  # Now, since a model that the script drops is collected when each rank pleases.
        for prefix, each in models.prefixed_modules(module, by_name=True):
            _prefixes.set(each, max(prefix, prefix_of(each), key=len))
    generation += 1


def prefix_of(module: nn.Module) -> str:
    """In the outermost model that has been noted."""
    return _prefixes.get(module) or ""


def _built_models() -> list[nn.Module]:
    """A wrapper whose constructor failed has no members."""
    return [model for model, _ in _models.items() if "_modules" in vars(model)]


def fsdp1_roots() -> list[Any]:
    return [each for each, _ in _fsdp1_units.items() if vars(each).get("_is_root")]


def fsdp1_units(root: nn.Module) -> list[Any]:
    return [each for each in root.modules() if models.is_a(each, models.FSDP1) and each._handle is not None]


def named_parameters(stepper: Any) -> Iterator[tuple[str, Any]]:
    """Those that an optimizer, a DeepSpeed engine or a module trains."""
    if isinstance(stepper, nn.Module):
        named = {id(each): (name, each) for name, each in reversed(list(_own_parameters(stepper)))}
        yield from ((name, each) for name, each in reversed(named.values()) if each.requires_grad)
        return
    names = _names_by_id(generation, _progress.backwards)
    for position, each in enumerate(models.parameters_of(stepper)):
        if each.requires_grad and not nn.parameter.is_lazy(each):
            yield names.get(id(each), f"parameter {position} of the optimizer, of shape {list(each.shape)}"), each


@functools.lru_cache(maxsize=1)
def _names_by_id(*_as_of: int) -> dict[int, str]:
    """A script may have an optimizer for each weight."""
    names: dict[int, str] = {}
    for model in _built_models():  # A model's parts are noted too, and give shorter names.
        for name, each in _own_parameters(model):
            names[id(each)] = max(name, names.get(id(each), ""), key=len)
    return names


def _own_parameters(model: nn.Module) -> Iterator[tuple[str, Any]]:
    for prefix, module in models.prefixed_modules(model):
        yield from ((prefix + name, each) for name, each in module._parameters.items() if each is not None)


def has_gradients(model: Any) -> bool:
    return any(each.grad is not None for each in model.parameters())


def weights_of(stepper: Any) -> list[Weight]:
    pairs = ((name, plain_values(_held(each))) for name, each in named_parameters(stepper))
    return [Weight(name, values) for name, values in pairs if values is not None]


def _held(parameter: Any) -> Any:
    if (partition := getattr(parameter, "ds_tensor", None)) is None:
        return parameter
    if getattr(partition, "final_location", None) == "nvme":
        return None
    start, stop = models.zero3_share(parameter)
    return partition.detach()[: stop - start]
