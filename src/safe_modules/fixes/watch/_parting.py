"""Judges two ranks' samples of weights that should be equal and are not, and words the warning."""

from __future__ import annotations

import itertools
import math
import operator
import statistics
from typing import Any, NamedTuple

from safe_modules._probes.parting import Cause, cause_in_the_setup
from safe_modules._runtime.events import listing, spell_ranks
from safe_modules.fixes.watch._findings import Finding
from safe_modules.fixes.watch._samples import Difference, digest_of

_MOST_ROUNDING = 0.02
_CHOSEN_SETTINGS = frozenset(("lr", "weight_decay", "betas", "momentum", "eps"))
"""An optimizer may also keep statistics in its groups, as Prodigy does, which differ with the least rounding."""


class Entry(NamedTuple):
    """One weight of a sample."""

    name: str
    values_seen: int
    epsilon: float


class Seen(NamedTuple):
    """What one rank has seen. It travels as a list."""

    step: int
    settings: dict[str, int]
    fingerprints: list[int]
    values: list[float]

    earlier_values: list[float]
    """As the step before ended. It is empty if there was no look then."""

    written: list[int] | None
    """The weights that the script has been seen to change between steps. `None` if it may have changed any."""

    excused: list[int]
    """Those that it has changed since it took a gradient that the step does not use, as an attack on them does, and
    those that have had no gradient.
    """

    stepped: list[int]
    """Those that this step was seen to change."""

    resting: list[int]
    """Those that are as they were at the last sample, while others are not."""


class _Gap(NamedTuple):
    """Between two ranks' copies of a value."""

    weight: int
    size: float
    is_beyond_rounding: bool

    before: float
    """Its size as the step before ended."""

    last_bits: float

    @property
    def is_steady(self) -> bool:
        return abs(self.size - self.before) <= abs(self.size) / 4


class Subject(NamedTuple):
    library: str
    layout: list[Entry]
    step: int
    is_early: bool

    sees_steps: bool
    """Otherwise the earlier look is a step old, so that every weight has been written since."""

    def is_harmless(self, details: dict[int, Any]) -> bool:
        mine, theirs = (Seen(*each) for each in details.values())
        if _CHOSEN_SETTINGS.intersection(_differing_settings(mine, theirs)) or mine.step != theirs.step:
            return False
        gaps = self._gaps(mine, theirs)
        differing = _differing(mine, theirs)
        excused = mine.excused, theirs.excused, _kept_by_one(mine, theirs, gaps)
        lasting = differing.difference(self._passing(mine, theirs, gaps), *excused)
        return not lasting or _is_rounding(lasting, differing, gaps)

    def _gaps(self, mine: Seen, theirs: Seen) -> list[_Gap]:
        # A weight that began at zero is rounded on the scale of what was added to it.
        scale = max(filter(math.isfinite, map(abs, mine.values)), default=0)
        weights = (number for number, each in enumerate(self.layout) for _ in range(each.values_seen))
        sizes = map(operator.sub, mine.values, theirs.values)
        earlier = itertools.chain(map(operator.sub, mine.earlier_values, theirs.earlier_values), itertools.repeat(0))
        rounding = [min(4 * each.epsilon * math.sqrt(self.step), _MOST_ROUNDING) * scale for each in self.layout]
        return [
            _Gap(n, size, abs(size) > rounding[n], before, 2 * self.layout[n].epsilon * (abs(value) + abs(size)))
            for n, value, size, before in zip(weights, mine.values, sizes, earlier, strict=False)
            if abs(size) > 0
        ]

    def _passing(self, mine: Seen, theirs: Seen, gaps: list[_Gap]) -> set[int]:
        """The weights that both ranks' scripts perturb, as by noise that they take out after the step."""
        if mine.written is None or theirs.written is None:
            return set(range(len(self.layout)))
        large: dict[int, list[_Gap]] = {}
        for gap in filter(operator.attrgetter("is_beyond_rounding"), gaps):
            large.setdefault(gap.weight, []).append(gap)
        steady = {weight: [gap.is_steady for gap in each] for weight, each in large.items()}
        by_both = set(mine.written).intersection(theirs.written)
        lasted = {weight: _only_scaled(each) for weight, each in large.items()} if self.sees_steps else steady
        together = [each for weight in by_both for each in lasted.get(weight, ())]
        has_lasted = _mostly(together) if together else not self.sees_steps
        # Each rank may draw for itself which weights it perturbs.
        by_one = set(mine.written).symmetric_difference(theirs.written).intersection(large)
        if not (mine.written and theirs.written):  # Then only a gap that the step before had too is noise.
            by_one = {n for n in by_one if _mostly([abs(gap.before) > abs(gap.size) / 100 for gap in large[n]])}
        drawn = {weight for weight in by_one if not _mostly(steady[weight])}
        return drawn if has_lasted else drawn | by_both

    def explain(self, difference: Difference) -> Finding:
        sides = difference.sides if len(difference.sides) > 1 else [[rank] for rank in difference.details]
        if len(sides) > 1 and len(sides[0]) > len(sides[1]):
            odd = sorted(itertools.chain(*sides[1:]))
            who = f"{spell_ranks(odd)} {'has' if len(odd) == 1 else 'have'} other weights than {spell_ranks(sides[0])}"
        else:
            odd, among = sorted(itertools.chain(*sides)), ", among others" * (len(sides) > 2)
            who = f"the weights differ between {' and '.join(map(spell_ranks, sorted(sides[:2])))}{among}"
        mine, theirs = (Seen(*each) for each in difference.details.values())
        last_equal = difference.last_equal_step
        is_from_the_start = self.is_early and not last_equal
        if last_equal:
            when = f"They were equal before step {last_equal}, and differ before step {self.step}."
        else:
            when = "They differ from the start." if is_from_the_start else f"They differ before step {self.step}."
        parameters = [self.layout[each].name for each in sorted(_differing(mine, theirs))]
        cause = cause_in_the_setup(self.library, is_from_the_start, _differing_settings(mine, theirs))
        cause = cause or self._cause_in_the_run(len(parameters), {mine.step, theirs.step})
        lines = [
            f"{who}, though {self.library} takes them for copies of one model.",
            *[f"Parameters: {listing(parameters, 4)}, of {len(self.layout)}."] * bool(parameters),
            when,
            f"Likely cause: {cause.text} {cause.cure}",
        ]
        step = 1 if is_from_the_start else self.step
        fields = {"ranks": odd, "parameters": parameters[:100], "step": step, "last_equal_step": last_equal}
        return Finding("\n  ".join(lines), fields | {"cause": cause.text})

    def _cause_in_the_run(self, differing: int, steps: set[int]) -> Cause:
        if len(steps) > 1:
            return Cause("Some ranks have skipped a step that others took.", "Let all ranks decide together to skip.")
        if differing > len(self.layout) / 2:
            return Cause(
                "A rank clips, scales or adds to its gradients alone, or has loaded other weights or optimizer state.",
                "Treat them alike on every rank.",
            )
        return Cause(
            "A rank changes these weights or their gradients alone, or its memory is faulty.",
            "If the script treats them alike on every rank, test that rank's device.",
        )


def _kept_by_one(mine: Seen, theirs: Seen, gaps: list[_Gap]) -> set[int]:
    """Weights that no step trains, such as a moving average that rank 0 alone updates. A flipped bit is one value."""
    untrained = _differing(mine, theirs).intersection(mine.resting + theirs.resting) - {*mine.stepped, *theirs.stepped}
    return untrained if len(untrained) > 1 or sum(each.weight in untrained for each in gaps) > 1 else set()


def _only_scaled(gaps: list[_Gap]) -> list[bool]:
    """A decay scales a weight's gaps by one factor. An attack that is found anew does not, even on a fixed batch."""
    factor = statistics.median_low(each.before / each.size for each in gaps)
    return [each.is_steady and abs(each.size * factor - each.before) <= each.last_bits for each in gaps]


def _mostly(answers: list[bool]) -> bool:
    return sum(answers) >= 0.75 * len(answers)


def _is_rounding(lasting: set[int], differing: set[int], gaps: list[_Gap]) -> bool:
    """Rounding moves many values a little, some up and some down. A flipped bit moves one."""
    if any(each.is_beyond_rounding for each in gaps if each.weight in lasting):
        return False
    signs = [each.size > 0 for each in gaps if not each.is_beyond_rounding]
    return len(set(signs)) == 2 or (len(signs) < 8 and len(differing) > 1)


def plain_settings(groups: list[dict[str, Any]]) -> dict[str, int]:
    """A digest of each of the optimizer's settings. To read a rate that is a tensor would be to wait for the device."""
    settings = {str(key): tuple(group.get(key) for group in groups) for key in set().union(*groups)}
    return {key: digest_of(values) for key, values in settings.items() if _is_plain(values)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | None)


def _differing_settings(mine: Seen, theirs: Seen) -> list[str]:
    return [key for key, value in mine.settings.items() if theirs.settings.get(key, value) != value]


def _differing(mine: Seen, theirs: Seen) -> set[int]:
    return unequal(mine.fingerprints, theirs.fingerprints)


def unequal(fingerprints: list[int], others: list[int]) -> set[int]:
    return set(itertools.compress(itertools.count(), map(operator.ne, fingerprints, others)))
