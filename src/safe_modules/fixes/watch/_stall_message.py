"""Sums up where the ranks are, in a few lines whatever their number."""

from __future__ import annotations

import collections
from typing import NamedTuple

from safe_modules._probes.deadlock import Deadlock, Wait, awaited_ranks
from safe_modules._runtime.events import spell_ranks
from safe_modules.fixes.watch._findings import Finding

_MOST_ROWS = 8
_EVERY_RANK = "Every rank of a group must make each collective call, in the same order."


class Whereabouts(NamedTuple):
    wait: Wait
    line: str
    activity: str
    """A phase, such as "backward", or how it has left."""

    when: str


class _Place(NamedTuple):
    line: str
    doing: str


def describe(
    everyone: dict[int, Whereabouts],
    size: int | None,
    deadlock: Deadlock | None,
    cause: str | None,
    seconds: float,
    timeout: float,
) -> Finding:
    """With no `size`, the ranks that are left out were not asked."""
    waits = {rank: each.wait for rank, each in everyone.items()}
    departed = [rank for rank, wait in waits.items() if wait.has_left]
    silent = sorted(set(range(size or 0)) - everyone.keys())
    awaited = sorted(rank for rank in awaited_ranks(waits) if rank in silent or not waits.get(rank, Wait()).collectives)
    groups = {each.group for wait in waits.values() for each in wait.collectives}

    places = collections.defaultdict(list)
    for rank, each in sorted(everyone.items()):
        places[_Place(each.line, _doing(each, names_group=1 < len(groups) <= _MOST_ROWS))].append(rank)
    if silent:
        places[_Place("", "no answer: killed, frozen, or not patched")] = silent
    at_fault = set(awaited)
    rows = sorted(places.items(), key=lambda row: (at_fault.isdisjoint(row[1]), len(row[1]), row[1]))
    rows = rows if len(rows) <= _MOST_ROWS else [*rows[: _MOST_ROWS - 1], max(rows, key=lambda row: len(row[1]))]

    if size and deadlock:
        head = f"the ranks have waited for each other for {seconds:.0f} s, and the wait cannot end."
    elif size:
        head = f"the ranks have waited for {seconds:.0f} s, and will time out at {timeout:.0f} s."
    elif seconds:
        head = (
            f"it has waited for {seconds:.0f} s, and will time out at {timeout:.0f} s. The others could not be asked."
        )
    else:
        head = "a collective has failed, because a rank has left the job while the others still need it."
    cause = cause or (_likely_cause(rows, awaited, departed, deadlock) if size or departed else "")
    fields = {
        "ranks": awaited if size else sorted(set(departed) - {max(everyone, key=list(everyone).index)}),
        "seconds": round(seconds),
        "places": [{"ranks": ranks, **place._asdict()} for place, ranks in rows],
        "cause": cause,
    }
    hidden = sum(map(len, places.values())) - sum(len(ranks) for _, ranks in rows)
    lines = [
        head,
        *_table(rows),
        *[f"and {hidden} ranks in {len(places) - len(rows)} other places"] * bool(hidden),
        cause,
    ]
    return Finding("\n  ".join(filter(None, lines)), fields, is_proven=deadlock is not None)


def _doing(each: Whereabouts, names_group: bool) -> str:
    if each.wait.has_left:
        return f"{each.activity}, {each.when}"
    if not each.wait.collectives:
        return f"in no collective{f', in {each.activity}' * bool(each.activity)}, {each.when}"
    first = each.wait.collectives[0]
    name = {"wait": "a wait"}.get(first.name, first.name.strip("_"))
    inside = f" in {each.activity}" * (each.activity not in ("", name))
    return f"{name}{f' of group {first.group}' * names_group}{inside}, {each.when}"


def _table(rows: list[tuple[_Place, list[int]]]) -> list[str]:
    cells = [(spell_ranks(ranks, limit=3), *place) for place, ranks in rows]
    widths = [max(len(row[column]) for row in cells) for column in range(2)]
    return [f"{ranks:{widths[0]}}  {line:{widths[1]}}  {doing}" for ranks, line, doing in cells]


def _likely_cause(
    rows: list[tuple[_Place, list[int]]], awaited: list[int], departed: list[int], deadlock: Deadlock | None
) -> str:
    if departed and (not awaited or not set(departed).isdisjoint(awaited)):
        return f"A rank that has left cannot be waited for. {_EVERY_RANK} Do all have the same number of batches?"
    if awaited and not deadlock:
        return f"They wait for {spell_ranks(awaited)}. If that is only slow, give the group a longer time-out."
    if len(rows) == 1:
        return (
            _EVERY_RANK if deadlock else "All have begun the same collective, so look at the network and the devices."
        )
    # The odd one out is more likely in a call of the script's own than in a library's forward or backward.
    place, ranks = min(
        rows, key=lambda row: (" in backward" in row[0].doing or " in forward" in row[0].doing, len(row[1]))
    )
    is_alone = place.line and sum(other.line == place.line for other, _ in rows) == 1
    return f"Only {spell_ranks(ranks)} reached {place.line}. " * bool(is_alone) + _EVERY_RANK
