"""Keeps our state on the object that it is about, so that it lives as long as that object and no longer.

A table keyed by weak references would not do: a value that leads back to its key keeps the key alive for good. Both
helpers write to the instance's `__dict__`, since the wrappers of modules forward `setattr` to what they wrap.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Slot(Generic[Value]):
    """One value for each object. Copies and pickles of the object do not get it, so they load without us."""

    def __init__(self, name: str) -> None:
        self._key = f"_safe_modules_{name}"
        self._owners: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()

    def get(self, owner: object) -> Value | None:
        held = getattr(owner, "__dict__", {}).get(self._key)
        return held.value if type(held) is _Held and held.owner == id(owner) else None

    def set(self, owner: object, value: Value) -> Value:
        vars(owner)[self._key] = _Held(id(owner), value)
        self._owners[id(owner)] = owner
        return value

    def ensure(self, owner: object, make: Callable[[], Value]) -> Value:
        value = self.get(owner)
        return self.set(owner, make()) if value is None else value

    def pop(self, owner: object) -> Value | None:
        value = self.get(owner)
        vars(owner).pop(self._key, None)
        return value

    def items(self) -> list[tuple[Any, Value]]:
        """The objects that are alive and have a value."""
        owners = (reference() for reference in self._owners.valuerefs())  # A copy, as other threads may add to it.
        return [(owner, value) for owner in owners if (value := self.get(owner)) is not None]


class _Held:
    def __init__(self, owner: int, value: Any) -> None:
        self.owner, self.value = owner, value

    def __reduce__(self) -> tuple[Any, ...]:
        return tuple, ()


class CopiedSlot(Generic[Value]):
    """One value for each object, which copies of the object get too. For state that belongs with a module's hooks."""

    def __init__(self, name: str) -> None:
        self._key = f"_safe_modules_{name}"

    def get(self, owner: object) -> Value | None:
        return vars(owner).get(self._key)

    def set(self, owner: object, value: Value) -> None:
        vars(owner)[self._key] = value

    def pop(self, owner: object) -> Value | None:
        return vars(owner).pop(self._key, None)


@contextlib.contextmanager
def shadowed(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Intercept one object's method for the length of the block."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
