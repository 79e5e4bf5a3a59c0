"""Puts one wrapper in place of one target, and takes it out again."""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

from safe_modules.engine import aliases
from safe_modules.engine.fix import Hook


class TargetMissing(Exception):
    """The installed release does not have a hook's target."""


class TargetChanged(Exception):
    """The target exists, but not in the form that the wrapper was written for."""


class Site:
    """A hook bound to its target in an imported module. Creating one changes nothing."""

    def __init__(self, hook: Hook) -> None:
        *classes, self._name = hook.target.split(".")
        try:
            self._owner: Any = sys.modules[hook.module]
            for name in classes:
                self._owner = vars(self._owner)[name]
            self._stock = vars(self._owner)[self._name]
        except KeyError:
            raise TargetMissing(f"{hook.path} does not exist") from None
        self.hook = hook
        self.enabled = False
        self._is_method = bool(classes)
        is_descriptor = isinstance(self._stock, (staticmethod, classmethod))
        original = self._stock.__func__ if is_descriptor else self._stock
        _check_parameters(hook, original)
        self._function = self._wrap(original, hook.wrapper)
        self._patched = type(self._stock)(self._function) if is_descriptor else self._function

    def _wrap(self, original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
        def patched(*args: Any, **kwargs: Any) -> Any:
            if self.enabled:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        # Dynamo caches and counts compilations per code object, so targets must not share one.
        patched.__code__ = patched.__code__.replace(co_name=f"patched_{self._name}")
        functools.update_wrapper(patched, original)
        # TorchScript would read the original's source, and look its names up in this module.
        patched.__prepare_scriptable__ = lambda: original  # type: ignore[attr-defined]
        return patched

    def install(self) -> None:
        if self.hook.prepare is not None:
            self.hook.prepare(self.hook.wrapper)
            self.hook.prepare(self._function)
        self.enabled = True
        self._replace(self._stock, self._patched)

    def remove(self) -> None:
        """Restore the target if ours is still on top. Whoever kept a reference gets stock behaviour from it."""
        self.enabled = False
        self._replace(self._patched, self._stock)

    def _replace(self, old: Any, new: Any) -> None:
        if vars(self._owner).get(self._name) is old:
            setattr(self._owner, self._name, new)
        if not self._is_method:
            aliases.schedule(old, new)

    def is_live(self) -> bool:
        """Whether a call of the target still reaches our wrapper, as far as other patchers let that be seen."""
        candidates, seen = [vars(self._owner).get(self._name)], set()
        while candidates:
            candidate = candidates.pop()
            if candidate is self._function:
                return True
            if id(candidate) not in seen:
                seen.add(id(candidate))
                candidates += _functions_held_by(candidate)
        return False


def _functions_held_by(function: Any) -> list[Any]:
    held = [getattr(function, name, None) for name in ("__func__", "__wrapped__")]
    for cell in getattr(function, "__closure__", None) or ():
        with contextlib.suppress(ValueError):  # An empty cell.
            held.append(cell.cell_contents)
    return [value for value in held if callable(value)]


def _check_parameters(hook: Hook, original: Any) -> None:
    import inspect  # Slow to import, but any library that we patch has done so already.

    if not callable(original):
        raise TargetChanged(f"{hook.path} is not a function")
    if not hook.parameters:
        return
    parameters = list(inspect.signature(original).parameters.values())
    names = tuple(parameter.name for parameter in parameters)
    for parameter, expected in zip(parameters, hook.parameters, strict=False):
        if parameter.kind is parameter.VAR_POSITIONAL:
            return  # A decorator that sets no `__wrapped__` hides the rest.
        if parameter.name != expected:
            break
    if names[: len(hook.parameters)] != hook.parameters:
        raise TargetChanged(f"{hook.path} takes ({', '.join(names)}), not ({', '.join(hook.parameters)}, ...)")
