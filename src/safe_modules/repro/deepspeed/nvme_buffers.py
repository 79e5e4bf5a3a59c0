"""Too few buffers for Adam stop `initialize`, with the key to change."""

import tempfile

from safe_modules.repro import Outcome
from safe_modules.repro._nvme import NVME, Job, initialize, load_async_io, run
from safe_modules.repro._ranks import on_ranks


def _train(device: str, folder: str) -> Outcome:
    job = Job({"offload_optimizer": {**NVME, "buffer_count": 3}})
    try:
        engine = initialize(job, folder)
    except ValueError as error:
        return Outcome("buffer_count" in str(error) and "4" in str(error), "initialize names the key and the value")
    try:
        run(device, engine, job, range(2))
    except AssertionError as error:
        return Outcome(False, f"step {engine.global_steps + 1} stops with {error!r}")
    return Outcome(True, "three buffers are enough")


def check(device: str) -> Outcome:
    load_async_io(device)
    with tempfile.TemporaryDirectory() as folder:
        return on_ranks(_train, 2, device, folder)[0]
