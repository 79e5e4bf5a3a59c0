"""Tells the user of unused parameters, but not of those that a later backward of the same step reaches."""

from __future__ import annotations

import logging
import weakref
from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import Tensor, nn

_NAMES_SHOWN = 20


class Listener(NamedTuple):
    tally: Callable[[int], object] = lambda steps: None
    log: Callable[[str], object] = lambda message: logging.getLogger("safe_modules").warning(
        "safe_modules: %s", message
    )


class Report:
    def __init__(self, module: nn.Module, listener: Listener) -> None:
        self._module = module
        self._listener = listener
        self._logged = False
        self._unconfirmed: weakref.finalize[[str], Report] | None = None

    def suspect(self, names: Callable[[], str]) -> None:
        """Count a short step now. Its log line waits for the next forward, or for the model's or the process's end."""
        self._listener.tally(1)
        if not self._logged:
            message = (
                f"DDP finished a step that gave this rank no gradient for {names()}; if it never does, check the model"
            )
            self._unconfirmed = weakref.finalize(self, self._listener.log, message)

    def withdraw(self) -> None:
        self._listener.tally(-1)
        if self._unconfirmed is not None:
            self._unconfirmed.detach()

    def confirm(self) -> None:
        if self._unconfirmed is not None:
            self._logged = True
            self._unconfirmed()
            self._unconfirmed = None

    def names(self, parameters: Sequence[Tensor]) -> str:
        wanted = set(parameters)
        names = [name for name, parameter in self._module.named_parameters() if parameter in wanted]
        more = len(names) - _NAMES_SHOWN
        return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")
