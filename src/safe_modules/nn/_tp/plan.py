"""Which attention heads each rank computes."""

from __future__ import annotations

import math
from collections import Counter
from typing import Literal, NamedTuple

from safe_modules._runtime.events import deliberate

Uneven = Literal["pad", "error"]


class HeadSplitError(ValueError):
    """Attention cannot be split across these ranks exactly, or not evenly where that was asked for."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        deliberate(self)


class RankHeads(NamedTuple):
    """One rank's share of an attention layer."""

    query_heads: range
    """Empty for an idle rank, which computes one head of zeros so as to take part in every collective."""

    kv_heads: tuple[int, ...]
    """The key/value head in each local slot. A head repeats where the rank's queries straddle groups unequally."""

    queries_per_kv_head: int
    """Local query `i` attends to local slot `i // queries_per_kv_head`."""


def plan_heads(num_heads: int, num_kv_heads: int, world_size: int, uneven: Uneven = "pad") -> tuple[RankHeads, ...]:
    """Say which heads each rank computes. A pure function: it needs no process group.

    Every query head goes to exactly one rank, and no rank has more than one above another. A key/value head is
    replicated on each rank that has one of its queries.

    Args:
        uneven: What to do unless `world_size` divides both head counts: replicate and pad, or raise.

    Raises:
        HeadSplitError: With `uneven="error"`, giving the rank counts that would split evenly.
    """
    for name, count in {"num_heads": num_heads, "num_kv_heads": num_kv_heads, "world_size": world_size}.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise ValueError(f"{name} must be a positive integer, not {count!r}")
    if uneven not in ("pad", "error"):
        raise ValueError(f'uneven must be "pad" or "error", not {uneven!r}')
    if num_heads % num_kv_heads:
        raise HeadSplitError(f"{num_heads} query heads do not form equal groups over {num_kv_heads} key/value heads")
    if uneven == "error" and num_kv_heads % world_size:
        raise HeadSplitError(describe_split(num_heads, num_kv_heads, world_size))

    # Rounding each boundary, rather than handing out the remainder first, keeps it on a group's edge when it can be.
    starts = [-(-rank * num_heads // world_size) for rank in range(world_size + 1)]
    return tuple(_share(range(starts[r], starts[r + 1]), num_heads // num_kv_heads) for r in range(world_size))


def _share(queries: range, group_size: int) -> RankHeads:
    queries_by_kv_head = Counter(query // group_size for query in queries)
    per_slot = math.gcd(*queries_by_kv_head.values()) or 1
    slots = tuple(head for head, count in queries_by_kv_head.items() for _ in range(count // per_slot))
    return RankHeads(queries, slots, per_slot)


def describe_split(num_heads: int, num_kv_heads: int, world_size: int) -> str:
    even = ", ".join(str(ranks) for ranks in range(1, num_kv_heads + 1) if num_kv_heads % ranks == 0)
    return (
        f"{num_heads} query heads and {num_kv_heads} key/value heads do not split evenly over {world_size} ranks "
        f"(rank counts that would: {even})"
    )
