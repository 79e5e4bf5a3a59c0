"""Lets a signal handler's error through the places where we catch our own.

A handler that raises, as for preemption or a time limit, does so in whichever frame is running. Its usual error is
`TimeoutError`, which is an `OSError`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator


def is_a_handlers(error: BaseException) -> bool:
    import signal
    import traceback

    if isinstance(error, TimeoutError) and error.errno is None:  # Its handler may have put the earlier one back.
        return True
    handlers = (getattr(handler, "func", handler) for handler in map(signal.getsignal, signal.valid_signals()))
    codes = {
        getattr(handler, "__code__", None) or getattr(type(handler).__call__, "__code__", None) for handler in handlers
    }
    return any(frame.f_code in codes for frame, _ in traceback.walk_tb(error.__traceback__))


def pass_on(error: BaseException) -> None:
    """Call it first in an `except` block that does not raise."""
    if is_a_handlers(error):
        raise error


@contextlib.contextmanager
def ignoring(*kinds: type[BaseException]) -> Iterator[None]:
    """`contextlib.suppress`, for any but a handler's error."""
    try:
        yield
    except kinds as error:
        pass_on(error)
