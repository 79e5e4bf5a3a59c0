"""Tells the engine when a module has been imported, without importing anything itself."""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


class ImportWatcher:
    """A `sys.meta_path` finder that calls `on_import(name)` as soon as a watched module's body has run."""

    def __init__(self, on_import: Callable[[str], None]) -> None:
        self._on_import = on_import
        self._names: set[str] = set()
        self._searching: set[str] = set()

    def watch(self, names: set[str]) -> None:
        """Watch exactly these modules. With none, leave `sys.meta_path`."""
        self._names = names
        # Another thread may be walking the list, so it is left alone if it is right.
        if self in sys.meta_path[bool(names) :]:
            sys.meta_path.remove(self)
        if names and self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in names:
            if _is_running(module := sys.modules.get(name)):
                _notify_when_done(module.__spec__, self._on_import)  # type: ignore[union-attr, arg-type]

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # Another library's hook may, like this one, ask all the other finders.
        if name not in self._names or name in self._searching:
            return None
        self._searching.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec = next(filter(None, specs), None)
        finally:
            self._searching.discard(name)
        if spec is not None and hasattr(spec.loader, "exec_module"):
            spec.loader = _NotifyingLoader(spec, self._on_import)  # type: ignore[assignment]
        return spec


class _NotifyingLoader:
    def __init__(self, spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
        self._spec = spec
        self._loader: Any = spec.loader
        self._on_import = on_import

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_loader"), name)

    def exec_module(self, module: ModuleType) -> None:
        if self._spec.loader is self:
            module.__loader__ = self._spec.loader = self._loader
        self._loader.exec_module(module)
        self._on_import(self._spec.name)


def _notify_when_done(spec: ModuleSpec, on_import: Callable[[str], None]) -> None:
    """For a module whose body is running already, in another thread or further up in this one.

    It is past the finders, and waiting for it could deadlock. All that is left to observe is that the import system
    clears a flag on the spec when the body ends, so the spec has a class that sees this until then.
    """
    kind: Any = type(spec)

    class Observed(kind):
        def __setattr__(self, name: str, value: Any) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                self.__class__ = kind
                if spec.name in sys.modules:  # Otherwise the import has failed.
                    on_import(spec.name)

    spec.__class__ = Observed


def _is_running(module: ModuleType | None) -> bool:
    """A module is in `sys.modules` from the first line of its body, when its functions do not exist yet."""
    return getattr(getattr(module, "__spec__", None), "_initializing", False)


def has_run(name: str, just_imported: str | None) -> bool:
    module = sys.modules.get(name)
    return module is not None and (name == just_imported or not _is_running(module))


def submodule_exists(name: str) -> bool:
    """Whether an imported package has this submodule. `importlib.util.find_spec` would import its parents."""
    if name in sys.modules:
        return True
    package, *parts = name.split(".")
    path = getattr(sys.modules[package], "__path__", None)
    for part in parts:
        spec = PathFinder.find_spec(part, list(path)) if path else None
        if spec is None:
            return False
        path = spec.submodule_search_locations
    return True
