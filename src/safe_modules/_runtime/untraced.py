"""Keeps dynamo out of our frames, as it keeps out of the torch functions that they wrap."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import torch

Function = TypeVar("Function", bound=Callable[..., Any])


def untraced(function: Function) -> Function:
    """Neither this function nor what it calls is compiled. Unlike `torch.compiler.disable`, it imports nothing."""
    return _skip(function, callees_too=True)


def untraced_itself(function: Function) -> Function:
    """What this function calls is compiled or not as it would be without it."""
    return _skip(function, callees_too=False)


def _skip(function: Function, callees_too: bool) -> Function:
    frames = torch._C._dynamo.eval_frame
    callees = frames._FrameAction.SKIP if callees_too else frames._FrameAction.DEFAULT
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, callees))
    return function
