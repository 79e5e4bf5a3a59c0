"""Makes the recorded calls again on the user's own model, whole and unwrapped, in one process."""

from __future__ import annotations

import os
import pickle
import sys
from pathlib import Path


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
