"""Finds out that ranks which share a seedable sampler's shuffle have other seeds, where no call is collective.

Each rank leaves its latest seeds in the store, and later looks at the next rank's. Nothing waits, and nothing but a
warning depends on it. One seed in common is enough, since a rank may be an epoch ahead, or have had a preview.
"""

from __future__ import annotations

import collections

from safe_modules._runtime import job
from safe_modules._runtime.ranks import Ranks

_SEEDS_KEPT = 8


def _own(ranks: Ranks) -> collections.deque[str]:
    return ranks.once("seeds", lambda: collections.deque(maxlen=_SEEDS_KEPT))


def publish(ranks: Ranks, seed: int) -> bool:
    """Returns whether it is this rank's first."""
    seeds = _own(ranks)
    if is_new := str(seed) not in seeds:
        seeds.append(str(seed))
        ranks.store.set(f"seeds/{ranks.rank}", " ".join([job.restart_count(), *seeds]))
    return is_new and len(seeds) == 1


def next_rank_differs(ranks: Ranks) -> bool:
    if not ranks.store.check([key := f"seeds/{(ranks.rank + 1) % ranks.size}"]):
        return False
    restarts, *seeds = ranks.store.get(key).decode().split()
    return restarts == job.restart_count() and set(seeds).isdisjoint(_own(ranks))  # The store outlives a restart.
