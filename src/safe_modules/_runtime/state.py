"""Keeps our state about an object for as long as that object lives, and no longer.

Scripts pickle, copy and compare their objects' attributes, so a `Slot` keeps its values in a table beside them. Python
has no table that lets go of a key to which its own value leads back. Such a value needs a weak reference, or an
`Attachment`.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")


class Slot(Generic[Value]):
    """One value for each object, by its identity. Copies and pickles of the object know nothing of it.

    A value must not lead back to its owner, which would then live for good. An owner that cannot be weakly referenced
    keeps no value. `swap_tensors` refuses a tensor that is an owner, as it does any that is weakly referenced.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self._entries: dict[int, tuple[weakref.ref[Any], Value]] = {}

    def get(self, owner: object) -> Value | None:
        entry = self._entries.get(id(owner))
        return None if entry is None else entry[1]

    def set(self, owner: object, value: Value) -> Value:
        entries, key = self._entries, id(owner)
        with contextlib.suppress(TypeError):
            # The callback runs before the owner's id can be given to another object.
            entries[key] = weakref.ref(owner, lambda _: entries.pop(key, None)), value
        return value

    def ensure(self, owner: object, make: Callable[[], Value]) -> Value:
        value = self.get(owner)
        return self.set(owner, make()) if value is None else value

    def pop(self, owner: object) -> Value | None:
        entry = self._entries.pop(id(owner), None)
        return None if entry is None else entry[1]

    def items(self) -> list[tuple[Any, Value]]:
        """The objects that are alive and have a value."""
        entries = self._entries.copy().values()  # Other threads, and the collector, may change the table.
        return [(owner, value) for ref, value in entries if value is not None and (owner := ref()) is not None]

    def is_empty(self) -> bool:
        return not self._entries


class Attachment(Slot[Value]):
    """A value in its owner's `__dict__`, which may lead back to the owner, and which copies of the owner get too.

    Only for what a library builds for its own use, such as ZeRO's wrapper of an optimizer. Never for a script's object.
    """

    def __init__(self, name: str) -> None:
        super().__init__(f"_safe_modules_{name}")
        self._owners: Slot[bool] = Slot(name)

    def get(self, owner: object) -> Value | None:
        return getattr(owner, "__dict__", {}).get(self.name)

    def set(self, owner: object, value: Value) -> Value:
        vars(owner)[self.name] = value  # Wrappers forward `setattr` to what they wrap.
        self._owners.set(owner, True)
        return value

    def pop(self, owner: object) -> Value | None:
        return vars(owner).pop(self.name, None)

    def items(self) -> list[tuple[Any, Value]]:
        return [(owner, value) for owner, _ in self._owners.items() if (value := self.get(owner)) is not None]

    def is_empty(self) -> bool:
        return not self.items()


@contextlib.contextmanager
def shadowed(owner: object, name: str, replacement: object) -> Iterator[None]:
    """Replace one object's method or attribute for the length of the block."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
