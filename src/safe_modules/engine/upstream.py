"""Checks that the installed libraries have what a record relies on. It imports and calls nothing of theirs."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from types import CodeType, FunctionType
from typing import Any

from safe_modules._runtime.functions import layers
from safe_modules.engine.fix import Hook, Names


class Missing(Exception):
    """The installed release lacks a target or a name."""


class Changed(Exception):
    """A target exists, but not in the form that the wrapper was written for."""


def may_be_missing(wanted: Hook | Names) -> bool:
    if not (wanted.new_in or wanted.gone_in):
        return False
    package = wanted.module.partition(".")[0]
    release = getattr(sys.modules[package], "__version__", None)
    if not isinstance(release, str):  # It is still being imported.
        from importlib import metadata

        release = metadata.version(package)
    is_older = wanted.new_in is not None and release_numbers(release) < release_numbers(wanted.new_in)
    return is_older or (wanted.gone_in is not None and release_numbers(release) >= release_numbers(wanted.gone_in))


def release_numbers(release: str) -> tuple[int, ...]:
    import re

    return tuple(map(int, re.findall(r"\d+", release.partition("+")[0])[:3]))


def find_target(hook: Hook) -> tuple[Any, str]:
    """The module or class that defines the hook's target, and the target's name."""
    *classes, name = hook.target.split(".")
    try:
        owner: Any = sys.modules[hook.module]
        for class_name in classes:
            owner = vars(owner)[class_name]
        vars(owner)[name]
    except KeyError:
        raise Missing(f"{hook.path} does not exist") from None
    return owner, name


def check_target(hook: Hook) -> None:
    owner, name = find_target(hook)
    function = vars(owner)[name]
    function = function.__func__ if isinstance(function, staticmethod | classmethod) else function
    if not callable(function):
        raise Changed(f"{hook.path} is not a function")
    if not hook.parameters:
        return
    names, has_more = _positional_parameters(function)
    # A decorator that sets no `__wrapped__` hides the rest behind `*args`.
    if names[: len(hook.parameters)] != (hook.parameters[: len(names)] if has_more else hook.parameters):
        raise Changed(f"{hook.path} takes ({', '.join(names)}), not ({', '.join(hook.parameters)}, ...)")


def _positional_parameters(function: Any) -> tuple[tuple[str, ...], bool]:
    """Their names, and whether `*args` follows. `inspect.signature` would take a third of `patch_all()`'s time."""
    import inspect  # Any library that we patch has imported it by now.

    innermost = inspect.unwrap(function)
    if not isinstance(innermost, FunctionType):
        return (), True
    code = innermost.__code__
    return code.co_varnames[: code.co_argcount], bool(code.co_flags & 0x04)


def check_names(wanted: Names) -> None:
    path = ".".join(filter(None, (wanted.module, wanted.owner)))
    owner: Any = sys.modules[wanted.module]
    for step in filter(None, wanted.owner.split(".")):
        if (owner := getattr(owner, step, None)) is None:
            raise Missing(f"{path} does not exist")
    names_wanted = wanted.names.replace("?", "").split()
    absent = [choices for choices in names_wanted if not any(hasattr(owner, n) for n in choices.split("|"))]
    for names in _other_names(owner, {name for choices in absent for name in choices.split("|")}) if absent else ():
        if not (absent := [choices for choices in absent if names.isdisjoint(choices.split("|"))]):
            break
    if absent:
        raise Missing(f"{path} has no {', '.join(absent)}")


def _other_names(owner: Any, sought: set[str]) -> Iterator[set[str]]:
    """Those that `hasattr` cannot see, because they only come to exist on an instance or in a call. Cheapest first."""
    if isinstance(owner, type):
        yield {name for kind in owner.__mro__ for name in getattr(kind, "__annotations__", ())}
        members = [getattr(member, "__func__", member) for kind in owner.__mro__[:-1] for member in vars(kind).values()]
    else:
        yield set(_positional_parameters(owner)[0])
        members = [owner]
    functions = [member for member in members if type(member) is FunctionType]
    yield from _attributes_set_in([function.__code__ for function in functions], sought)
    # Then what they decorate, which is in their closures even if they set no `__wrapped__`, and what they define.
    inner = (each for function in functions for each in layers(function, and_closures=True))
    codes = [each.__code__ for each in inner if type(each) is FunctionType]
    for code in codes:
        codes += [constant for constant in code.co_consts if type(constant) is CodeType]
    yield from _attributes_set_in(codes, sought)


def _attributes_set_in(codes: list[CodeType], sought: set[str]) -> Iterator[set[str]]:
    """It looks for the instruction's two bytes. `dis` is plainer, but makes `patch_all()` take four times as long."""
    from opcode import opmap

    for code in codes:
        if mentioned := sought.intersection(code.co_names):
            store = opmap["STORE_ATTR"]
            yield {name for name in mentioned if bytes([store, code.co_names.index(name) & 0xFF]) in code.co_code}
