"""Puts one function in place of one target, runs the fixes' wrappers from it, and takes it out again.

This is the only place that replaces a library's function. The drop-ins and the check go through it too.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from types import FunctionType
from typing import Any, NamedTuple

from safe_modules._runtime import signals
from safe_modules._runtime.events import is_being_traced, is_deliberate
from safe_modules._runtime.functions import layers
from safe_modules.engine.fix import Hook
from safe_modules.engine.upstream import find_target

Replacements = dict[int, Any]
"""By the id of a function that modules may have imported by name: what they should hold instead."""


class Link(NamedTuple):
    hook: Hook

    stand_down: Callable[[Exception], None] | None
    """Called if the wrapper meets something unexpected. `None` lets the error end the job."""


class Site:
    """A target in an imported module, shared by all the fixes that wrap it. Creating one changes nothing."""

    def __init__(self, hook: Hook) -> None:
        self._owner, self._name = find_target(hook)
        self._stock = vars(self._owner)[self._name]
        is_descriptor = isinstance(self._stock, staticmethod | classmethod)
        original = self._stock.__func__ if is_descriptor else self._stock
        is_compiled_method = isinstance(self._owner, type) and type(original).__name__ == "instancemethod"
        self._original = _from_own_frame(original, self._name) if is_compiled_method else original
        self.links: Sequence[Link] = ()

        chain = self._original

        # Where dynamo meets a method of an object that it has built itself, it takes only functions from a closure.
        def patched(*args: Any, **kwargs: Any) -> Any:
            return chain(*args, **kwargs)

        def set_chain(function: Callable[..., Any]) -> None:
            nonlocal chain
            chain = function

        self._set_chain = set_chain
        self.function = functools.update_wrapper(_with_own_code(patched, f"patched_{self._name}"), original)
        # TorchScript would read the original's source, and look its names up in this module.
        self.function.__prepare_scriptable__ = lambda: self._scriptable(original)  # type: ignore[attr-defined]
        self._patched = type(self._stock)(self.function) if is_descriptor else self.function

    def _scriptable(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A wrapper may have a `for_torchscript`, which is given the function and returns the one to compile."""
        for link in self.links:
            function = getattr(link.hook.wrapper, "for_torchscript", lambda same: same)(function)
        return function

    def prepare(self, hook: Hook) -> None:
        if hook.prepare is not None:
            hook.prepare(hook.wrapper)
            hook.prepare(self.function)

    def run(self, links: Sequence[Link], replacements: Replacements) -> None:
        """Run these wrappers from now on, the innermost first. With none, restore the target if ours is on top.

        Whoever has kept a reference to our function then gets the library's behaviour from it.
        """
        chain = self._original
        for hook, stand_down in links:
            inner = chain
            chain = _guarded(hook, inner, stand_down) if stand_down else functools.partial(hook.wrapper, inner)
            vars(chain)["__wrapped__"] = inner  # An outer wrapper may ask for the signature.
        if bool(links) != bool(self.links):
            self.set_in_place(bool(links))
            if not isinstance(self._owner, type):
                old, new = (self._stock, self._patched) if links else (self._patched, self._stock)
                replacements[id(old)] = new
        self._set_chain(chain)
        self.links = links

    def set_in_place(self, is_in_place: bool) -> None:
        """Put our function, or the library's, at the target, unless another patcher's is there."""
        old, new = (self._stock, self._patched) if is_in_place else (self._patched, self._stock)
        if vars(self._owner).get(self._name) is old:
            setattr(self._owner, self._name, new)

    def is_live(self) -> bool:
        """Whether a call of the target still reaches our function, as far as other patchers let that be seen."""
        return any(each is self.function for each in layers(vars(self._owner).get(self._name), and_closures=True))


def wrap_for_good(
    module: str, target: str, wrapper: Callable[..., Any], prepare: Callable[[Any], object] | None = None
) -> Site:
    """For a wrapper that is no fix's, and that nothing turns off. The arguments are those of `Hook`."""
    site = Site(hook := Hook(module, target, wrapper, prepare=prepare))
    site.prepare(hook)
    replacements: Replacements = {}
    site.run([Link(hook, None)], replacements)
    rebind_aliases(replacements)
    return site


def _guarded(hook: Hook, inner: Callable[..., Any], stand_down: Callable[[Exception], None]) -> Callable[..., Any]:
    wrapper = hook.wrapper

    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced():
            return wrapper(inner, *args, **kwargs)
        original = _Original(inner)
        try:
            return wrapper(original, *args, **kwargs)
        except Exception as error:
            if original.is_unfinished or is_deliberate(error) or signals.is_a_handlers(error):
                raise
            stand_down(error)
        return original.results[0] if original.results else inner(*args, **kwargs)

    return _with_own_code(guarded, f"guarded_{hook.target.rpartition('.')[2]}")


def guarded_listener(
    listener: Callable[..., Any], is_on: Callable[[], bool], stand_down: Callable[[Exception], None]
) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        if is_being_traced() or not is_on():
            return None
        try:
            return listener(*args, **kwargs)
        except Exception as error:
            if is_deliberate(error) or signals.is_a_handlers(error):
                raise
            stand_down(error)
        return None

    return guarded


def fall_back_on(original: Callable[..., Any], result: Any) -> None:
    """For a wrapper that asked the library for more than its caller did: what the caller gets if the wrapper fails."""
    if isinstance(original, _Original):
        original.results = (result,)


class _Original:
    """What a guarded wrapper calls. It remembers how that went, so that the library never runs a second time."""

    is_unfinished = False
    results: tuple[Any, ...] = ()

    def __init__(self, function: Callable[..., Any]) -> None:
        self.__wrapped__ = function

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        self.is_unfinished = True
        result = self.__wrapped__(*args, **kwargs)
        self.is_unfinished, self.results = False, (result,)
        return result


def _from_own_frame(method: Callable[..., Any], name: str) -> Callable[..., Any]:
    """pybind sends a call on a Python subclass back to it, unless the calling frame has the method's name."""

    def call(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return method(self, *args, **kwargs)

    return _with_own_code(call, name)


def _with_own_code(function: Any, name: str) -> FunctionType:
    """Dynamo caches and counts compilations per code object, so targets must not share one."""
    function.__code__ = function.__code__.replace(co_name=name)
    return function


def rebind_aliases(replacements: Replacements) -> None:
    """Follow `from x import y` into every module, with one sweep for all the functions that were replaced."""
    replaced = set(replacements)
    for module in list(sys.modules.values()) if replaced else ():
        try:
            namespace = object.__getattribute__(module, "__dict__")  # `getattr` would make a lazy module import.
        except AttributeError:
            continue
        if isinstance(namespace, dict) and not replaced.isdisjoint(map(id, namespace.values())):
            namespace.update({name: replacements[id(f)] for name, f in list(namespace.items()) if id(f) in replaced})
