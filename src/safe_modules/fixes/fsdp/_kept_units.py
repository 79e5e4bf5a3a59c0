"""What is known of a unit that stays gathered after its forward, and how a change of its shards is seen."""

from __future__ import annotations

import collections
from typing import Any

import torch
from torch import Tensor

from safe_modules._probes import fingerprints
from safe_modules._probes.models import ranks_of
from safe_modules._runtime.ranks import Ranks
from safe_modules.engine.fix import Fix
from safe_modules.fixes.fsdp import _peers

_MOST_COMPARISONS_TOGETHER = 512
"""For a job that steps rarely, or with no optimizer."""

_MOST_LOOKS, _BATCHES_FOR_A_LOOK = 4, 32
"""A loop that evaluates, or calls `unshard()`, in each step must not read the shards in each."""

reductions: collections.Counter[frozenset[int]] = collections.Counter()
"""By the ranks that made them, since two models on the same ranks may each have a process group of their own."""

_units: collections.Counter[frozenset[int]] = collections.Counter()


class Kept:
    """A unit that stays gathered after its forward."""

    def __init__(self, kind: Any, members: frozenset[int]) -> None:
        _units[members] += 1
        self.kind, self.members, self.number = kind, members, _units[members]
        self.has_changed = self.keeps_changing = False
        """Whether it has ever been stale, and whether the ranks have agreed to gather it in every forward."""

        self.reductions: int | None = None
        """As of its last forward that `communicates`, or the last `unshard()` that gathered it."""

        # As of its last forward.
        self.versions: list[int] | None = None
        self.fingerprints: list[Tensor] | None = None
        self.awaits_backward = self.communicates = self.had_grad_enabled = False

        self.versions_of_copies: list[int] = []
        """FSDP2's, as they were gathered."""

        self.is_summoned_alone = False
        """The call under way gathers no other unit, so one rank may be making it without the others."""

        self.trained: set[int] = set()
        """The ids of its parameters that have awaited a gradient."""

        self.is_stepped = self.follows_a_step = False
        """Whether its own optimizer, and whether any, has stepped since its last forward."""

        self.is_swapped = self.is_gathered_by_an_evaluation = self.has_run_unchecked = self.has_lost_a_vote = False
        self.steps = 0
        self.comparisons_together_left, self.next_comparison_alone = _MOST_COMPARISONS_TOGETHER, 1
        self.looks: float = _MOST_LOOKS

    def takes_a_look(self) -> bool:
        """Whether the shards may be read once more, outside the two schedules."""
        may_look = self.looks >= 1
        self.looks -= may_look
        return may_look

    def note_a_batch(self) -> None:
        self.looks = min(self.looks + 1 / _BATCHES_FOR_A_LOOK, _MOST_LOOKS)

    def shows_a_change(self, unit: Any) -> bool:
        return self.is_stepped or self.versions not in (None, versions_of(self.kind.holders(unit)))

    def values_have_changed(self, unit: Any) -> bool:
        """It waits for the device."""
        if (now := fingerprints_of(unit, self.kind)) is None:
            return False
        before = self.fingerprints = self.fingerprints or now
        return not all(map(torch.equal, before, now))

    def all_have(self, fix: Fix, unit: Any) -> bool:
        return _peers.all_have(fix.id, Ranks.of(self.kind.group(unit)), unit.device)

    def warn(self, fix: Fix) -> None:
        fix.warn(
            "a unit's shards have changed while it was still gathered from an earlier forward that had no backward, so "
            f"it runs on its old weights. {self.kind.CURE}"
        )

    def note_a_change(self, fix: Fix) -> bool:
        self.has_changed = True
        fix.repaired("gathered again a unit that a forward had left gathered, since its shards had changed")
        return True


def members_of(group: Any) -> frozenset[int]:
    return Ranks.of(group).once("members", lambda: frozenset(ranks_of(group)))


def versions_of(tensors: list[Tensor]) -> list[int]:
    return list(map(_version, tensors))


def _version(tensor: Tensor) -> int:
    """`is_inference` cannot tell. A parameter whose `.data` was set in that mode keeps its counter."""
    try:
        return tensor._version
    except RuntimeError:  # A tensor that was made in inference mode has no counter.
        return 0


def fingerprints_of(unit: Any, kind: Any) -> list[Tensor] | None:
    if not fingerprints.may_look() or (shards := kind.shards(unit)) is None:
        return None
    with fingerprints.looking():
        readable = (each for each in map(fingerprints.plain_values, shards) if each is not None)
        return list(map(fingerprints.fingerprint, readable))
