"""A frozen weight on NVMe is in the checkpoint, and comes back from it."""

import tempfile

from safe_modules.repro import Outcome
from safe_modules.repro._nvme import ALL_ON_DISK, CPU, Job, load_async_io, train
from safe_modules.repro._ranks import on_ranks


def check(device: str) -> Outcome:
    load_async_io(device)
    job = Job({"offload_optimizer": CPU, "offload_param": {**ALL_ON_DISK, "max_in_cpu": 10_000}}, ["012"], frozen="012")
    with tempfile.TemporaryDirectory() as folder:
        saved = on_ranks(train, 2, device, job, folder, 0, 1)[0]
        loaded = on_ranks(train, 2, device, job, folder, 1)[0]
    share = float(saved.ne(loaded).float().mean())
    return Outcome(share == 0, f"{share:.0%} of the weights are not the saved ones")
