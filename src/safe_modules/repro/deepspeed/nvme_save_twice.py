"""The second save under one tag holds the second step's swap files."""

import tempfile
from pathlib import Path

from safe_modules.repro import Outcome, fault_if_raises
from safe_modules.repro._nvme import NVME, Job, initialize, load_async_io, run
from safe_modules.repro._ranks import on_ranks


def _save(device: str, folder: str) -> None:
    job = Job({"offload_optimizer": NVME})
    engine = initialize(job, folder)
    for step in range(2):
        run(device, engine, job, range(step, step + 1))
        engine.save_checkpoint(folder, "reused")
    engine.save_checkpoint(folder, "new")


@fault_if_raises("FileExistsError")
def check(device: str) -> Outcome:
    load_async_io(device)
    with tempfile.TemporaryDirectory() as folder:
        on_ranks(_save, 2, device, folder)
        reused, new = (
            [path.read_bytes() for path in sorted(Path(folder, tag).rglob("*.swp"))] for tag in ("reused", "new")
        )
    return Outcome(bool(new) and reused == new, f"{len(reused)} swap files, equal to a new tag's: {reused == new}")
