"""Why copies of a weight may have come to differ between ranks."""

from __future__ import annotations

from collections.abc import Collection
from typing import NamedTuple


class Cause(NamedTuple):
    text: str
    cure: str


def cause_in_the_setup(library: str, is_from_the_start: bool, differing_settings: Collection[str]) -> Cause | None:
    """`differing_settings` are keys of the optimizer's parameter groups. With no evidence there is no cause."""
    if "lr" in differing_settings:
        return Cause("The ranks use different learning rates.", "Step the schedule alike on every rank.")
    if differing_settings:
        names = ", ".join(sorted(differing_settings))
        return Cause(f"The ranks' optimizers differ in {names}.", "Build the optimizer alike on every rank.")
    if is_from_the_start and library in ("DDP", "DeepSpeed"):
        return Cause(
            f"A rank changes its initial weights after {library} has made them equal, by a load or in its forward.",
            "Load and initialise them before the model is wrapped, or alike on every rank.",
        )
    if is_from_the_start:
        return Cause(
            f"Each rank builds, loads or changes its own initial weights, and {library} does not then make them equal.",
            "Seed all ranks alike before the model is built, and load it on all of them.",
        )
    return None
