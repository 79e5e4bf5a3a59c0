"""What the tests are about to run on, and how its ranks can communicate."""

import os
import platform
import tempfile

import torch
import torch.distributed as dist

from safe_modules.engine.status import installed_release
from safe_modules.fixes import TESTED_RELEASES
from safe_modules.fixes._repro.ranks import NCCL_SHARES_A_GPU, take_a_device
from safe_modules.testing import RankFailure, run_ranks

MOST_RANKS = 4
_SECONDS = 45
"""For the trial of NCCL, which may hang."""


def hardware(has_gpus):
    found = {"cores": len(os.sched_getaffinity(0)), "gpus": []}
    if has_gpus:
        gpus = map(torch.cuda.get_device_properties, range(torch.cuda.device_count()))
        found["gpus"] = [f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB" for gpu in gpus]
    return found


def releases(has_gpus):
    found = {"python": platform.python_version(), **{name: installed_release(name) for name in TESTED_RELEASES}}
    if has_gpus:
        found |= {"cuda": torch.version.cuda, "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    return found


def choose_collectives(device):
    """Sets the variable that the ranks go by, and returns the choice in words."""
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    if gpus >= MOST_RANKS:
        return "NCCL, with a GPU for each rank"
    own = f"NCCL for up to {gpus} ranks, with a GPU each; for more, " if gpus > 1 else ""
    os.environ[NCCL_SHARES_A_GPU] = "1"
    try:
        with tempfile.TemporaryDirectory() as folder:
            ranks = max(gpus + 1, 2)  # So that two share.
            run_ranks(_communicate, ranks, device, folder, backend=None, timeout=_SECONDS, start_method="spawn")
    except RankFailure as failure:
        del os.environ[NCCL_SHARES_A_GPU]
        reason = next(iter(failure.errors.values()))[:500]
        return f"{own}the relay through host memory, and not NCCL, whose ranks could not share a GPU: {reason}"
    return f"{own}NCCL over loopback, between ranks that share a GPU" if gpus else "gloo, in a rehearsal on the CPU"


def _communicate(device, folder):
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(take_a_device(device), f"file://{folder}/store", rank=rank, world_size=size)
    mine = torch.full((1 << 18,), float(rank), device=device)
    everyones, total = mine.new_empty(size * len(mine)), torch.empty_like(mine)
    dist.all_gather_into_tensor(everyones, mine)
    dist.reduce_scatter_tensor(total, everyones)
    dist.all_reduce(mine, group=dist.new_group())
    assert total.eq(size * rank).all() and mine.eq(sum(range(size))).all(), "its collectives gave wrong numbers"
