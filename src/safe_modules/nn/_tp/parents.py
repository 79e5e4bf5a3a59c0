"""Finds the module that holds a layer, which torch does not record."""

from __future__ import annotations

import gc
import weakref

from torch import nn

_parents: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


def parent_of(layer: nn.Module) -> nn.Module | None:
    """One walk over the heap serves every layer that exists by then."""
    if not _is_known(layer):
        for candidate in gc.get_objects():
            if issubclass(type(candidate), nn.Module) and isinstance(children := vars(candidate).get("_modules"), dict):
                _parents.update(dict.fromkeys(map(id, children.values()), candidate))
    return _parents[id(layer)] if _is_known(layer) else None


def _is_known(layer: nn.Module) -> bool:
    parent = _parents.get(id(layer))
    return parent is not None and any(child is layer for child in parent.children())
