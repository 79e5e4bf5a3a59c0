"""Lets a package offer names without importing them until they are asked for."""

from __future__ import annotations

import importlib
from collections.abc import Callable
from typing import Any


def exports(package: str, **modules: str) -> Callable[[str], Any]:
    """A `__getattr__` for `package`. Each keyword is a name, and its value the submodule that defines it."""

    def find(name: str) -> Any:
        if name not in modules:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{package}.{modules[name]}"), name)

    return find
