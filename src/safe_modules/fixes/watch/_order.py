"""Keeps the order in which this rank gathers and reduces its modules, in each process group.

Collectives are paired by their position in the group, so samples go by that position too, and need no steps.
"""

from __future__ import annotations

import base64
import collections
import functools
import itertools
import json
import sys
import zlib
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from safe_modules._probes import models
from safe_modules._runtime.events import spell_ranks
from safe_modules._runtime.state import Slot
from safe_modules._runtime.store import has_peers
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _progress, _samples, _weights
from safe_modules.fixes.watch._findings import Finding

_LONGEST_INTERVAL = 4096
_TICKS_AT_REST = 3
_ROOT = "the root module"

_BINDING, WITH_WHOLE_MODULES = "order", "forwards"
"""One rank may run those of ZeRO-3's modules that need no gather. So an order with those only explains a hang."""


class Entry(NamedTuple):
    module: str
    step: int

    way: Sequence[str] = ()
    """The modules that ran since the last entry, and that are not compared."""


class _Order:
    def __init__(self, watcher: Fix, group: Any, kind: str) -> None:
        self.watcher, self.members = watcher, models.compact(models.ranks_of(group))
        self.series = f"{kind}.{_samples.digest_of([group.group_name, self.members]):x}"
        self.position = self.digest = 0
        self._entries: collections.deque[tuple[int, Entry]] = collections.deque(maxlen=3 * _LONGEST_INTERVAL)
        self._schedule = _progress.Schedule(_LONGEST_INTERVAL)
        self._seen = self._ticks_at_rest = 0

    def add(self, name: str, way: Sequence[str]) -> None:
        self.position, self.digest = self.position + 1, zlib.crc32(name.encode(), self.digest)
        self._entries.append((self.position, Entry(name, _progress.current_step(), way)))
        if self._schedule.is_due(self.position):
            self._offer(self.position, self.digest)

    def tick(self) -> None:
        """When the ranks come to rest, as to save or to wait, they need not be at a position of the schedule."""
        position, digest = self.position, self.digest
        self._ticks_at_rest, self._seen = self._ticks_at_rest + 1 if position == self._seen else 0, position
        if self._ticks_at_rest == _TICKS_AT_REST and position == self.position:
            self._offer(position, digest)

    def _offer(self, position: int, digest: int) -> None:
        if is_binding(self.series):
            about = self.watcher, self.series, str(position), self.members, _progress.current_step()
            _samples.offered.append(_samples.Sample(*about, (digest,), self.history, _Judge()))

    def history(self) -> str:
        """Packed, since it repeats itself."""
        entries = self._entries.copy()
        text = json.dumps([entries[0][0], [entry for _, entry in entries]])
        return base64.b64encode(zlib.compress(text.encode())).decode()


_orders: Slot[dict[str, _Order]] = Slot("order")
_names: Slot[str] = Slot("unit names")


def is_binding(series: str) -> bool:
    """Whether ranks that differ in it are at fault."""
    return series.startswith(_BINDING)


def note(
    watcher: Fix, group: Any, name: str, is_backward: bool = False, kind: str = _BINDING, way: Sequence[str] = ()
) -> None:
    if (order := (orders := _orders.ensure(group, dict)).get(kind)) is None and has_peers(group):
        order = orders[kind] = _Order(watcher, group, kind)
    if order is not None:
        order.add(sys.intern(f"the backward of {name}") if is_backward else name, way)


def fsdp2_name(parameters: list[Any]) -> str:
    """The innermost module that holds them all. FSDP2's own names depend on which forwards this rank has made."""
    if (name := _names.get(parameters[0])) is None:
        prefixes = (_weights.prefix_of(each._module_info.module) for each in parameters)
        levels = zip(*(each.split(".")[:-1] for each in prefixes), strict=False)
        name = ".".join(level[0] for level in itertools.takewhile(lambda level: len(set(level)) == 1, levels)) or _ROOT
        for each in parameters:
            _names.set(each, name)
    return name


def fsdp1_name(unit: Any) -> str:
    if _names.get(unit) is None:
        for root in _weights.fsdp1_roots():
            for prefix, module in models.prefixed_modules(root, by_name=True):
                if models.is_a(module, models.FSDP1):
                    _names.set(module, prefix[:-1] or _ROOT)
    return _names.ensure(unit, lambda: "a unit")


def name_modules(model: Any, module: Any) -> None:
    """Those of a ZeRO-3 model, unless this one has its name."""
    if _names.get(module) is None:
        for prefix, each in models.prefixed_modules(model, by_name=True):
            _names.set(each, prefix[:-1] or _ROOT)
        _names.ensure(module, lambda: type(module).__name__)


def zero3_name(module: Any) -> str:
    return _names.get(module) or type(module).__name__


def forget() -> None:
    """The next default group gives its groups the names that these had."""
    for group, _ in _orders.items():
        _orders.pop(group)


def _all_orders() -> list[_Order]:
    return [order for _, orders in _orders.items() for order in orders.copy().values()]


def tick() -> None:
    for order in _all_orders():
        order.tick()


def positions() -> dict[str, list[int]]:
    return {order.series: [order.position, order.digest] for order in _all_orders()}


def history(series: str) -> str | None:
    return next((order.history() for order in _all_orders() if order.series == series), None)


def first_difference(histories: dict[int, str]) -> dict[int, Entry] | None:
    """What each of two ranks ran at the first position where they differ, as far as both have got."""
    (one, mine), (other, theirs) = ((rank, _unpacked(text)) for rank, text in histories.items())
    for position, entry in mine.items():
        if position in theirs and entry.module != theirs[position].module:
            pairs = zip(_with_its_way(entry), _with_its_way(theirs[position]), strict=False)
            apart = next((pair for pair in pairs if pair[0].module != pair[1].module), (entry, theirs[position]))
            return dict(sorted(zip((one, other), apart, strict=True)))
    return None


def _with_its_way(entry: Entry) -> list[Entry]:
    return [*(Entry(module, entry.step) for module in entry.way), entry]


def _unpacked(text: str) -> dict[int, Entry]:
    first, entries = json.loads(zlib.decompress(base64.b64decode(text)))
    return {position: Entry(*each) for position, each in enumerate(entries, first)}


def describe(ran: dict[int, Entry], side_of: Any = lambda rank: [rank]) -> str:
    step = min(each.step for each in ran.values())
    return f"in step {step}, " + " where ".join(f"{spell_ranks(side_of(rank))} ran {ran[rank].module}" for rank in ran)


CURE = "Run every module on all ranks, in one order. A rank that has no input for one can give it a dummy, times zero."


class _Judge:
    def is_harmless(self, details: dict[int, str]) -> bool:
        return False

    def explain(self, difference: _samples.Difference) -> Finding:
        side_of, ran = functools.partial(_side_of, difference.sides), first_difference(difference.details)
        what = describe(ran, side_of) if ran else " and ".join(map(spell_ranks, difference.sides[:2])) + " differ"
        fields = {
            "ranks": sorted(rank for side in difference.sides[1:] for rank in side),
            "step": min(each.step for each in ran.values()) if ran else None,
            "modules": [{"ranks": side_of(rank), "module": each.module} for rank, each in (ran or {}).items()],
        }
        lines = [
            f"the ranks ran different modules: {what}.",
            "Their shards were mixed up, so the results are wrong.",
            CURE,
        ]
        return Finding("\n  ".join(lines), fields)


def _side_of(sides: Iterable[list[int]], rank: int) -> list[int]:
    return next((side for side in sides if rank in side), [rank])
