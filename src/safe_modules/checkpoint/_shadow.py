"""Intercepts one object's method for the length of a call."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any


@contextlib.contextmanager
def shadowed(owner: object, name: str, replacement: Callable[..., Any]) -> Iterator[None]:
    """Writes to the instance's `__dict__`, since the wrappers of modules forward `setattr` to what they wrap."""
    attributes = vars(owner)
    previous = {name: attributes[name]} if name in attributes else {}
    attributes[name] = replacement
    try:
        yield
    finally:
        del attributes[name]
        attributes.update(previous)
