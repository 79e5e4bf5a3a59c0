"""Saves and cold loads of 250 MB on two ranks and a disk of 200 MB a second, patched beside stock."""

import shutil

import torch.distributed as dist
from _slow_disk import slow_disk
from _table import report
from _timing import with_range
from checkpoints import SAVERS, cost, leave_the_cache, measure, ratios

from safe_modules.testing import run_ranks

MEGABYTES, ROUNDS = 250, 3


def costs_of(save, load, folder):
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
    seconds = cost(save)[0]
    leave_the_cache(folder)
    return {"save": seconds, "cold load": cost(load)[0]}


if __name__ == "__main__":
    for disk, keeps_a_cache in (("a slow disk", True), ("a slow mount with no cache", False)):
        for name, saver in SAVERS.items():
            with slow_disk(keeps_a_cache) as root:
                rounds = run_ranks(measure, 2, saver, MEGABYTES, f"{root}/run", ROUNDS, costs_of, timeout=900)[0]
            figures = ", ".join(with_range(ratios(rounds, what)) for what in ("save", "cold load"))
            report(f"{name}: save and cold load on {disk}, over unpatched", figures, "1.15, 1.2")
