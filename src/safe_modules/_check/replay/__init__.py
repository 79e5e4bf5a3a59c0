"""Makes the recorded calls again on the user's own model, whole and unwrapped, in one process."""

from __future__ import annotations

import contextlib
import os
import pickle
import sys
from dataclasses import dataclass, field
from pathlib import Path

from safe_modules._check import records as r


@dataclass(frozen=True)
class Task:
    key: str
    weights: tuple[tuple[str, tuple[r.Stored, ...]], ...]
    output_gradients: tuple[tuple[tuple[int, str], ...], ...]
    """For each backward pass that reached the call."""

    low_precision: str
    casts: bool
    has_count: bool


@dataclass
class Pass:
    """A call at one precision."""

    outputs: dict[int, tuple[tuple[int, ...], r.Sketch]]
    gradients: list[dict[str, r.Sketch]]
    random_state: r.Digest | None


@dataclass
class Outcome:
    error: str = ""
    passes: list[Pass] = field(default_factory=list)
    """In full precision, and then as the job computes, if that is lower."""

    share_of_the_mean: float | None = None
    """The loss over what it is without `num_items_in_batch`."""

    asks_for_ranks: bool = False


def main() -> None:
    """In a process of the job's own Python, which may have to import the script's modules."""
    folder = Path(sys.argv[1])
    sys.path[:], working_folder, tasks = pickle.loads((folder / "tasks").read_bytes())
    os.chdir(working_folder)
    from safe_modules._check.replay.calls import Replayer

    replayer = Replayer(folder)
    with (folder / "outcomes").open("wb") as file:
        for task in tasks:
            pickle.dump(replayer.replay(task), file)
            file.flush()


def read_outcomes(folder: Path) -> list[Outcome]:
    """Those that were finished, if the process was killed."""
    found = []
    with (
        contextlib.suppress(FileNotFoundError, EOFError, pickle.UnpicklingError),
        (folder / "outcomes").open("rb") as file,
    ):
        while True:
            found.append(pickle.load(file))
    return found
