"""Follows `from x import y` into every module, when a function is replaced after others have imported it."""

from __future__ import annotations

import sys
from typing import Any

_replacements: dict[int, tuple[Any, Any]] = {}


def schedule(old: Any, new: Any) -> None:
    """Note a replacement for the next `rebind()`, so that all of them share one sweep."""
    _replacements.pop(id(new), None)
    for key, (earlier, replacement) in _replacements.items():
        if replacement is old:
            _replacements[key] = (earlier, new)
    _replacements[id(old)] = (old, new)


def rebind() -> None:
    if not _replacements:
        return
    new_by_id = {key: new for key, (_, new) in _replacements.items()}
    replaced = set(new_by_id)
    for module in list(sys.modules.values()):
        try:
            namespace = object.__getattribute__(module, "__dict__")  # `getattr` would make a lazy module import.
        except AttributeError:
            continue
        if isinstance(namespace, dict) and not replaced.isdisjoint(map(id, namespace.values())):
            namespace.update({name: new_by_id[id(old)] for name, old in list(namespace.items()) if id(old) in replaced})
    _replacements.clear()
