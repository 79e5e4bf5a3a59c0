"""Whether some ranks' waits can never end. In doubt they can."""

from __future__ import annotations

import collections
import functools
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

POINT_TO_POINT = ("send", "recv")
_PAIRED = (*POINT_TO_POINT, "coalesced")
PEER_HAS_GONE = re.compile(r"Connection (closed|reset) by peer|Broken pipe")
"""gloo raises this where NCCL would wait."""


class Collective(NamedTuple):
    """The oldest unfinished one of a rank in a group."""

    group: str
    members: Sequence[int]
    name: str

    backend: str = ""
    number: int | None = None
    """Its place among the collectives of this group and back end. `None` for a send or a receive, or if unknown."""

    size: int = 0
    """In elements, where all ranks must give the same."""


class Wait(NamedTuple):
    collectives: tuple[Collective, ...] = ()

    reached: Mapping[str, int] = {}
    """The number of the last collective that the rank has begun, by `<back end>:<group>`, or by the group alone."""

    is_blocked: bool = False
    """It can begin nothing else until one of these ends. Otherwise it may be busy beside an asynchronous one."""

    has_left: bool = False


class Deadlock(NamedTuple):
    ranks: set[int]
    """Those that can never go on, without those that have left."""

    is_a_mismatch: bool
    """All of a group have begun one collective, but not of one kind or size."""


def find_deadlock(waits: Mapping[int, Wait]) -> Deadlock | None:
    """The waits must all have held at one moment. A rank that is missing from them is taken to be busy."""
    missing = functools.cache(functools.partial(_missing_ranks, waits))
    joined: dict[Collective, list[int]] = collections.defaultdict(list)
    for rank, wait in waits.items():
        for each in wait.collectives:
            joined[each].append(rank)

    kinds = collections.Counter(_slot(each) for each in joined if each.number is not None)
    mismatched = [each for each in joined if kinds[_slot(each)] > 1 and not missing(each)]
    stuck = {rank for each in mismatched for rank in joined[each]}

    # Begin with all that are blocked, and set free each that might be waiting for a rank that is free.
    stuck |= {rank for rank, wait in waits.items() if wait.has_left or (wait.is_blocked and wait.collectives)}
    uncertain = [each for each in joined if each not in mismatched]
    while may_end := [each for each in uncertain if not missing(each) or not missing(each) <= stuck]:
        stuck.difference_update(*(joined[each] for each in may_end))
        uncertain = [each for each in uncertain if each not in may_end]
    stuck |= {rank for each in mismatched for rank in joined[each]}
    stuck = {rank for rank in stuck if not waits[rank].has_left}
    return Deadlock(stuck, bool(mismatched)) if stuck else None


def awaited_ranks(waits: Mapping[int, Wait]) -> set[int]:
    """Those that some collective lacks."""
    collectives = {each for wait in waits.values() for each in wait.collectives}
    return set().union(*(_missing_ranks(waits, each) for each in collectives))


def _slot(collective: Collective) -> Collective:
    return collective._replace(name="", size=0)


def _missing_ranks(waits: Mapping[int, Wait], collective: Collective) -> set[int]:
    """None of them are known to be missing if it may be under way."""
    inside = {
        rank: each
        for rank in collective.members
        for each in waits.get(rank, _BUSY).collectives
        if each.group == collective.group
    }
    if collective.number is None:
        if collective.name not in _PAIRED:
            return set(collective.members) - inside.keys()
        names = collections.Counter(each.name for each in inside.values() if each.name in (*_PAIRED, "wait"))
        is_unpaired = len(names) == 1 and (collective.name in POINT_TO_POINT or names.total() == 1)
        return set(collective.members) if is_unpaired else set()  # Its peer is unknown, so any member may be the one.

    def has_begun(wait: Wait) -> bool:
        last = wait.reached.get(f"{collective.backend}:{collective.group}", wait.reached.get(collective.group, -1))
        return last >= (collective.number or 0)

    return {rank for rank in collective.members if not has_begun(waits.get(rank, _BUSY))}


_BUSY = Wait()
