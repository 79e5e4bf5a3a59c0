"""Store calls and bytes per rank for DDP steps with idle layers, at 8, 256 and 4,096 simulated ranks.

Target: per rank they grow by no more than one small entry for each peer. The ranks are our own objects for agreement
and the count of ranks with unused parameters, taking turns on one real store in this process.
"""

import torch.distributed as dist
from _table import report

from safe_modules._runtime.ranks import Ranks
from safe_modules._runtime.store import _stores
from safe_modules.ddp._globally_unused import FIX_ID, unused_count_of

SIZES = (8, 256, 4096)


class CountingStore:
    """Counts keys and values, in both directions."""

    def __init__(self, store):
        self.store, self.calls, self.bytes = store, 0, 0

    def __getattr__(self, name):
        def call(*args):
            result = getattr(self.store, name)(*args)
            self.calls += 1
            self.bytes += size_of([args, result])
            return result

        return call


def size_of(value):
    if isinstance(value, list | tuple):
        return sum(map(size_of, value))
    return len(value) if isinstance(value, str | bytes) else 8 * (value is not None)


def simulated_rank(store, rank, size):
    ranks = Ranks(dist.ProcessGroup(store, rank, size), rank, size)
    _stores[ranks.group] = CountingStore(store)
    return ranks


def announce(ranks):
    ranks.announce(FIX_ID)
    return True


def be_counted(ranks):
    return unused_count_of(ranks).before_reduction(has_unused=True)


def measure(size):
    """The busiest rank's calls and bytes, by phase. Each rank skips a layer in each step, which costs the most."""
    store = dist.HashStore()
    world = [simulated_rank(store, rank, size) for rank in range(size)]

    def cost(*turns):
        before = [(ranks.store.calls, ranks.store.bytes) for ranks in world]
        for turn in turns:
            assert all(turn(ranks) for ranks in world)
        spent = [(r.store.calls - calls, r.store.bytes - sent) for r, (calls, sent) in zip(world, before, strict=True)]
        return tuple(map(max, zip(*spent, strict=True)))

    step = be_counted, lambda ranks: unused_count_of(ranks).has_all_ranks(ranks)
    building = cost(announce, lambda r: r.all_have(FIX_ID, have_met=True), unused_count_of)
    first, _, later = (cost(*step) for _ in range(3))
    return {"building the first DDP": building, "the first step": first, "a later step": later}


if __name__ == "__main__":
    results = [measure(size) for size in SIZES]
    for phase in results[0]:
        figures = "; ".join(f"{result[phase][0]} and {result[phase][1]:,}" for result in results)
        report(f"Store calls and bytes per rank in {phase}, at 8, 256 and 4,096 ranks", figures, "one entry per peer")
