"""Knows which units are still gathered, and whether their shards have changed since.

To reshard after every forward that has no backward would make generation and frozen models gather again and again. So
it takes evidence. A change in place raises a version counter on all ranks alike, and they gather again together. One
through `.data` shows only in the values, which differ by rank and reach the host late, so that is only warned of.
"""

from __future__ import annotations

import functools
from typing import Any

from torch import Tensor

from safe_modules._probes import fingerprints
from safe_modules._runtime.events import Reporter
from safe_modules._runtime.state import Slot

_MOST_STEPS_BETWEEN_LOOKS = 512


class Fsdp1:
    """What is done to a `FlatParamHandle`."""

    CURE = "Update the parameters themselves, in place under torch.no_grad(), and not their .data."

    @staticmethod
    def is_gathered(handle: Any) -> bool:
        # While its views are skipped, the parameters show the gathered copy, and an update goes there.
        return not handle.needs_unshard() and not handle._skipped_use_sharded_views

    @staticmethod
    def shards(handle: Any) -> list[Tensor]:
        return [handle.flat_param._local_shard]

    @staticmethod
    def holders(handle: Any) -> list[Tensor]:
        return [handle.flat_param, handle.flat_param._local_shard, *(handle.flat_param._params or ())]

    @staticmethod
    def reshard(handle: Any) -> None:
        handle._free_unsharded_flat_param()


class Fsdp2:
    """What is done to an `FSDPParamGroup`."""

    CURE = "Call reshard() on that module before you update it."

    @staticmethod
    def is_gathered(unit: Any) -> bool:
        return not unit.is_sharded and unit._all_gather_result is None

    @staticmethod
    def shards(unit: Any) -> list[Tensor]:
        return [each.sharded_param for each in unit.fsdp_params]

    @staticmethod
    def holders(unit: Any) -> list[Tensor]:
        shards = Fsdp2.shards(unit)
        return [*shards, *(getattr(each, "_local_tensor", each) for each in shards)]

    @staticmethod
    def reshard(unit: Any) -> None:
        unit._to_sharded()


class _Gathering:
    def __init__(self, kind: Any, versions: list[int]) -> None:
        self.kind, self.versions = kind, versions
        self.steps = self.steps_at_last_look = 0
        self.fingerprints: fingerprints.Download | None = None
        """Of the shards, at the first step that the unit has stayed gathered through."""


_gatherings: Slot[_Gathering] = Slot("gatherings")
_without_a_baseline: Slot[bool] = Slot("new units")
_baselines: Slot[list[int]] = Slot("baselines")
"""An FSDP2 unit's versions after the first step of its life. By then a frozen model has been loaded."""

_downloads = fingerprints.Downloads()


def _versions(unit: Any, kind: Any) -> list[int]:
    return [0 if each.is_inference() else each._version for each in kind.holders(unit)]


def note_new(unit: Any) -> None:
    _without_a_baseline.set(unit, True)


def note(unit: Any, kind: Any) -> None:
    """FSDP1 calls it after each forward, whether that has gathered the unit or not."""
    if kind is Fsdp1 and (gathering := _gatherings.get(unit)) is not None:
        gathering.versions = _versions(unit, kind)
    else:
        _gatherings.set(unit, _Gathering(kind, _versions(unit, kind)))


def before_forward(fix: Reporter, unit: Any) -> None:
    if (gathering := _gatherings.get(unit)) is None:
        return
    if not gathering.kind.is_gathered(unit):
        _gatherings.pop(unit)
    elif _versions(unit, gathering.kind) != gathering.versions:
        _reshard(fix, unit, gathering)
    elif gathering.fingerprints is not None and fingerprints.may_look():
        last = gathering.steps_at_last_look
        if gathering.steps >= max(last + 1, min(2 * last, last + _MOST_STEPS_BETWEEN_LOOKS)):
            gathering.steps_at_last_look = gathering.steps
            compare = functools.partial(_compare, fix, gathering.kind.CURE)
            _downloads.add(compare, gathering.fingerprints, _fingerprints(unit, gathering.kind))
        _downloads.collect()


def after_step(fix: Reporter) -> None:
    for unit, _ in _without_a_baseline.items():
        _without_a_baseline.pop(unit)
        if hasattr(unit, "fsdp_params"):  # Its constructor may have raised.
            _baselines.set(unit, _versions(unit, Fsdp2))
    for unit, gathering in _gatherings.items():
        if not gathering.kind.is_gathered(unit):
            _gatherings.pop(unit)
        elif gathering.kind is Fsdp2 and _is_an_average(unit):
            # The module shows the gathered copies, and the script may be about to list its parameters.
            _reshard(fix, unit, gathering)
        else:
            gathering.steps += 1
            if gathering.fingerprints is None and fingerprints.may_look():
                gathering.fingerprints = _fingerprints(unit, gathering.kind)


def _is_an_average(unit: Any) -> bool:
    """Its shards change as the job goes on, and yet no backward has reached it."""
    baseline = _baselines.get(unit)
    has_changed = baseline is not None and baseline != _versions(unit, Fsdp2)
    return has_changed and all(each.grad is None for each in Fsdp2.shards(unit))


def _reshard(fix: Reporter, unit: Any, gathering: _Gathering) -> None:
    _gatherings.pop(unit)
    gathering.kind.reshard(unit)
    fix.repaired("resharded a unit that a forward had left gathered, so that it sees the updates of its shards")


def _fingerprints(unit: Any, kind: Any) -> fingerprints.Download:
    with fingerprints.looking():
        readable = (each for each in map(fingerprints.plain_values, kind.shards(unit)) if each is not None)
        return fingerprints.Download(list(map(fingerprints.fingerprint, readable)))


def _compare(fix: Reporter, cure: str, before: list[int], now: list[int]) -> None:
    if before != now:
        fix.warn(
            "the shards of a unit have been changed through .data, but it is still gathered from an earlier forward "
            f"that had no backward, so its forwards use the old weights. {cure}"
        )


def is_a_gathered_copy(tensor: Any) -> bool:
    units = (unit for unit, each in _gatherings.items() if each.kind is Fsdp2 and each.steps and not unit.is_sharded)
    copies = (getattr(each, "_unsharded_param", None) for unit in units for each in unit.fsdp_params)
    address = fingerprints.plain_values(tensor)
    return address is not None and any(each is not None and each.data_ptr() == address.data_ptr() for each in copies)
