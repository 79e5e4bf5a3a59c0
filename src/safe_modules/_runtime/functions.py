"""Looks inside wrapped functions, and keeps dynamo out of our own."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

_BINDERS = {
    MethodType: "__func__",
    staticmethod: "__func__",
    classmethod: "__func__",
    functools.partial: "func",
    functools.partialmethod: "func",
    property: "fget",
}


def layers(function: Any, *, and_closures: bool = False) -> Iterator[Any]:
    """A function and those that it decorates, outermost first. A partial or a bound method stands for its function.

    `and_closures` finds those under a decorator that sets no `__wrapped__`, and with them whatever else it calls.
    """
    pending, seen = [function], {}
    while pending:
        if (each := pending.pop()) is None or id(each) in seen:
            continue
        seen[id(each)] = each
        bound = [getattr(each, name) for kind, name in _BINDERS.items() if isinstance(each, kind)]
        if not bound:
            yield each
        pending += [*filter(callable, closure_of(each) if and_closures else ()), getattr(each, "__wrapped__", None)]
        pending += bound


def closure_of(function: Any) -> list[Any]:
    cells = function.__closure__ if isinstance(function, FunctionType) else None
    return gc.get_referents(*cells or ())  # Unlike `cell_contents`, it allows an empty cell.


def home_of(function: Any) -> str:
    """The module that defines it. `functools.wraps` copies `__module__`, so this goes by the globals."""
    home = function.__globals__.get("__name__") if isinstance(function, FunctionType) else type(function).__module__
    return home or ""


def untraced(function: Function) -> Function:
    """Neither this function nor what it calls is compiled. Unlike `torch.compiler.disable`, it imports nothing."""
    return _skip(function, callees_too=True)


def untraced_itself(function: Function) -> Function:
    """What this function calls is compiled or not as it would be without it."""
    return _skip(function, callees_too=False)


def _skip(function: Function, callees_too: bool) -> Function:
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function


def is_in_a_subgraph() -> bool:
    """Whether dynamo is tracing a checkpoint or an autograd function, where it may let nothing be changed.

    Call it from a function that dynamo takes for a constant, and so runs while it traces.
    """
    from torch._dynamo.symbolic_convert import InstructionTranslator

    try:
        return InstructionTranslator.current_tx().output.current_tracer.parent is not None
    except AttributeError:  # Something other than dynamo is tracing.
        return False
