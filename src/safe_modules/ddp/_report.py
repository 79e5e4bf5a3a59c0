"""Tells the user of unused parameters, but not of those that a later backward of the same step reaches."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence

from torch import Tensor, nn

from safe_modules._runtime.events import Reporter, listing


class Report:
    def __init__(self, module: nn.Module, reporter: Reporter) -> None:
        self._module = weakref.proxy(module)  # Its hooks may lead back to the DDP that we are kept for.
        self._reporter = reporter
        self._logged = False
        self._unconfirmed: weakref.finalize[[str], Report] | None = None

    def suspect(self, names: Callable[[], str]) -> None:
        """Count the step now. Its log line waits for the next forward, or for the model's or the process's end."""
        self._reporter.tally(1)
        if not self._logged:
            message = (
                f"DDP finished a step that gave this rank no gradient for {names()}. If it never does, check the model."
            )
            self._unconfirmed = weakref.finalize(self, self._reporter.describe_repair, message)

    def withdraw(self) -> None:
        self._reporter.tally(-1)
        if self._unconfirmed is not None:
            self._unconfirmed.detach()

    def confirm(self) -> None:
        if self._unconfirmed is not None:
            self._logged = True
            self._unconfirmed()
            self._unconfirmed = None

    def hook_ran_twice(self) -> None:
        self._reporter.warn(
            "a step had several backward passes, so DDP's comm hook ran for each. A hook that counts steps, as "
            "PowerSGD's does, is now one ahead. From here on this model runs unpatched, unused parameters included."
            " Add the losses and call backward once."
        )

    def stepped_unsynchronised(self, parameters: Sequence[Tensor]) -> None:
        self._reporter.warn(
            f"a second backward through one DDP step added to the gradients of {self.names(parameters)} after they "
            "had been averaged, and the ranks' weights have drifted apart. Add the losses and call backward once.",
            topic="second backward",
        )

    def went_on_after_an_error(self) -> None:
        self._reporter.repaired("finished the reduction of a backward that an error had interrupted on every rank")

    def cannot_go_on(self, reason: str) -> Exception:
        return self._reporter.refusal(f"DDP cannot go on after the error that interrupted the last backward: {reason}")

    def names(self, parameters: Sequence[Tensor]) -> str:
        wanted = set(parameters)
        return listing(name for name, parameter in self._module.named_parameters() if parameter in wanted)
