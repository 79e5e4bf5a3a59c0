"""Judges two ranks' samples of weights that should be equal and are not, and words the warning."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

from safe_modules._probes.parting import Cause, cause_in_the_setup
from safe_modules._runtime.events import listing, spell_ranks
from safe_modules.fixes.watch._findings import Finding
from safe_modules.fixes.watch._samples import Difference, digest_of

_MOST_ROUNDING = 0.02


class Subject(NamedTuple):
    library: str

    layout: list[tuple[str, int, float]]
    """For each weight: its name, how many of its values the details have, and its dtype's epsilon."""

    step: int
    is_first: bool

    def is_harmless(self, details: dict[int, Any]) -> bool:
        """Rounding moves many values a little, some up and some down. A flipped bit moves one."""
        if _differing_settings(details) or len({each["step"] for each in details.values()}) > 1:
            return False
        mine, theirs = (each["values"] for each in details.values())
        epsilons = (epsilon for _, count, epsilon in self.layout for _ in range(count))
        # A weight that began at zero is rounded on the scale of what was added to it.
        scale = max(filter(math.isfinite, map(abs, mine)), default=0)
        signs = []
        for one, other, epsilon in zip(mine, theirs, epsilons, strict=True):
            if abs(one - other) > min(4 * epsilon * math.sqrt(self.step), _MOST_ROUNDING) * scale:
                return False
            signs += [one > other] * (abs(one - other) > 0)
        differing = len(self._differing(details))
        is_too_sparse_to_tell = len(signs) < 8 and differing > (1 if signs else max(len(self.layout) / 2, 1))
        return len(set(signs)) == 2 or is_too_sparse_to_tell

    def _differing(self, details: dict[int, Any]) -> list[str]:
        rows = zip(self.layout, *(each["fingerprints"] for each in details.values()), strict=True)
        return [name for (name, *_), *fingerprints in rows if len(set(fingerprints)) > 1]

    def explain(self, difference: Difference) -> Finding:
        sides = difference.sides if len(difference.sides) > 1 else [[rank] for rank in difference.details]
        if len(sides) > 1 and len(sides[0]) > len(sides[1]):
            odd = sorted(itertools.chain(*sides[1:]))
            who = f"{spell_ranks(odd)} {'has' if len(odd) == 1 else 'have'} other weights than {spell_ranks(sides[0])}"
        else:
            odd, among = sorted(itertools.chain(*sides)), ", among others" * (len(sides) > 2)
            who = f"the weights differ between {' and '.join(map(spell_ranks, sorted(sides[:2])))}{among}"
        if last_equal := difference.last_equal_step:
            when = f"They were equal before step {last_equal}, and differ before step {self.step}."
        else:
            when = "They differ from the start." if self.is_first else f"They differ before step {self.step}."
        parameters = self._differing(difference.details)
        cause = cause_in_the_setup(self.library, self.is_first, _differing_settings(difference.details))
        cause = cause or self._cause_in_the_run(len(parameters), {each["step"] for each in difference.details.values()})
        lines = [
            f"{who}, though {self.library} takes them for copies of one model.",
            *[f"Parameters: {listing(parameters, 4)}, of {len(self.layout)}."] * bool(parameters),
            when,
            f"Likely cause: {cause.text} {cause.cure}",
        ]
        fields = {"ranks": odd, "parameters": parameters[:100], "step": self.step, "last_equal_step": last_equal}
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


def plain_settings(groups: list[dict[str, Any]]) -> dict[str, int]:
    """A digest of each of the optimizer's settings. To read a rate that is a tensor would be to wait for the device."""
    settings = {str(key): tuple(group.get(key) for group in groups) for key in set().union(*groups)}
    return {key: digest_of(values) for key, values in settings.items() if _is_plain(values)}


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if isinstance(value, tuple) else isinstance(value, int | float | None)


def _differing_settings(details: dict[int, Any]) -> list[str]:
    one, *others = (each["settings"] for each in details.values())
    return [key for key, value in one.items() if any(other.get(key, value) != value for other in others)]
