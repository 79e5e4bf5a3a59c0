"""Reads a call's arguments by name, so that a wrapper need not repeat its target's parameter list."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any


def arguments_of(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> dict[str, Any]:
    """Those that were given; defaults are not filled in."""
    import inspect  # Slow to import, but any library that we patch has done so already.

    return inspect.signature(function).bind(*args, **kwargs).arguments
