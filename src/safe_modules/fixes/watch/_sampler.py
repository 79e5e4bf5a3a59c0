"""Takes the samples of one owner's replicated weights.

Fingerprints are taken as a step begins and as it ends, and the ranks differ only if both do: a script may undo noise of
its own inside the step, or step a share and exchange it afterwards. A look at the end of the step before shows what the
script itself has written since, and those at DDP's backward passes what it has written for a moment, as SAM does.
Samples are compared only if the ranks have made the same number of collectives.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch

from safe_modules._probes import fingerprints, models
from safe_modules._probes.fingerprints import Download
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _parting, _samples, _weights
from safe_modules.fixes.watch._copies import Copies, copies_in

_FEWEST_VALUES_OF_A_WEIGHT, _VALUES_OF_A_MODEL = 16, 1024

downloads = fingerprints.Downloads()
_twins: collections.Counter[int] = collections.Counter()


class _Series:
    """The samples of the same layers."""

    def __init__(self, name: str, holds_its_first: bool) -> None:
        """A first sample follows no look. ZeRO's step overwrites what it shows, so there it waits for the second."""
        self.name, self._holds = name, holds_its_first
        self._held: list[tuple[_samples.Sample, _parting.Seen]] = []
        self._written: set[int] = set()
        """It only grows, since rounding up and down may leave a fingerprint as it was."""

        self._last_fingerprints: list[int] = []

    def offer(
        self,
        sample: _samples.Sample,
        settings: dict[str, int],
        untrained: Callable[[], set[int]],
        earlier_fingerprints: list[int],
        earlier_values: list[float],
        at_trial: list[int],
        at_backward: list[int],
        values: list[float],
        *views: list[int],
    ) -> None:
        self._written |= _parting.unequal(views[0], earlier_fingerprints) | _parting.unequal(views[0], at_backward)
        excused = list(_parting.unequal(views[0], at_trial) | untrained())
        stepped = _parting.unequal(views[0], views[-1])
        moved = _parting.unequal(views[0], self._last_fingerprints or earlier_fingerprints)
        self._last_fingerprints = views[0]
        resting = list(set(range(len(views[0]))) - moved) if moved else []
        seen = _parting.Seen(sample.step, settings, views[0], values, earlier_values, None, excused, [*stepped], [])
        self._held.append((sample._replace(digests=tuple(map(_samples.digest_of, views))), seen))
        holds, self._holds = self._holds, False
        while self._held and not holds:
            sample, seen = self._held.pop(0)
            written = list(self._written) if earlier_values else None
            details = functools.partial(seen._replace, written=written, resting=resting)
            _samples.offered.append(sample._replace(details=details))


class Sampler:
    def __init__(self, reduced: set[int] | None, number: int) -> None:
        """A DDP module has a `number` among those of its group, which all ranks build in one order."""
        self._reduced, self._number, self.count = reduced, number, 0
        self._series: dict[int, _Series] = {}
        self._earlier: dict[object, list[Download]] | None = None
        self._at_trial: dict[object, Download] = {}
        self._is_surely_a_trial = False
        self._at_backward: dict[object, Download] = {}
        self._inside: dict[object, Download] = {}
        self._unfinished: list[tuple[Any, ...]] = []
        self._trained: set[str] = set()
        """The weights of a DDP module that have been seen with a gradient."""

    @property
    def has_looked_ahead(self) -> bool:
        return self._earlier is not None

    def look_ahead(self, owner: Any) -> None:
        with fingerprints.looking():
            found = copies_in(owner, self._reduced)
            self._earlier = {each.layers: [_fingerprints(each), Download(_some_values(each))] for each in found}

    def look_at_trial(self, owner: Any, may_accumulate: bool) -> None:
        """The script takes a gradient that is not averaged."""
        self._is_surely_a_trial = not may_accumulate or (self._is_surely_a_trial and bool(self._at_trial))
        self._at_trial = self._at_trial or self._look_again(owner)

    def note_accumulation(self) -> None:
        self._at_trial = self._at_trial if self._is_surely_a_trial else {}

    def look_at_backward(self, owner: Any) -> None:
        self._at_backward = self._at_backward or self._look_again(owner)

    def look_inside_the_step(self, owner: Any) -> None:
        """At a closure's first backward. Its forward may have exchanged the weights."""
        self._inside = self._inside or self._look(owner)

    def _look_again(self, owner: Any) -> dict[object, Download]:
        return self._look(owner) if self.has_looked_ahead else {}

    def _look(self, owner: Any) -> dict[object, Download]:
        with fingerprints.looking():
            return {each.layers: _fingerprints(each) for each in copies_in(owner, self._reduced)}

    def forget_the_look(self) -> None:
        self._earlier, self._at_trial, self._at_backward = None, {}, {}

    def begin(
        self, watcher: Fix, owner: Any, count: int, step: int, groups: list[dict[str, Any]], sees_steps: bool
    ) -> None:
        earlier, self._earlier, self.count, self._unfinished = self._earlier or {}, None, self.count + 1, []
        with fingerprints.looking():
            self._note_gradients(owner)
            for copies in copies_in(owner, self._reduced):
                counts = [models.collective_count(group) for group in copies.groups]
                position = f"{count}.{step if None in counts else sum(filter(None, counts))}"
                some, series = _some_values(copies), self._series_of(owner, copies)
                layout = [
                    _parting.Entry(name, values.numel(), torch.finfo(values.dtype).eps)
                    for (name, _), values in zip(copies.weights, some, strict=True)
                ]
                about = _parting.Subject(copies.library, layout, step, self.count <= 2 and step <= 2, sees_steps)
                members = models.compact(copies.members)
                sample = _samples.Sample(watcher, series.name, position, members, step, (), dict, about)
                untrained = functools.partial(self._untrained, layout)
                offer = functools.partial(series.offer, sample, _parting.plain_settings(groups), untrained)
                before = earlier.get(copies.layers) or [Download([])] * 2
                since = [look.pop(copies.layers, Download([])) for look in (self._at_trial, self._at_backward)]
                self._unfinished.append((copies.layers, offer, *before, *since, Download(some), _fingerprints(copies)))

    def finish(self, owner: Any, looks_again: bool) -> None:
        unfinished, inside, self._unfinished, self._inside = self._unfinished, self._inside, [], {}
        with fingerprints.looking():
            self._note_gradients(owner)  # A closure makes them inside the step.
            found = copies_in(owner, self._reduced) if looks_again else None
            again = [[]] * len(unfinished) if found is None else [[_fingerprints(each)] for each in found]
        for (layers, offer, *views), later in zip(unfinished, again, strict=False):
            downloads.add(offer, *views, *filter(None, [inside.get(layers)]), *later)
        downloads.collect()

    def _note_gradients(self, owner: Any) -> None:
        if self._reduced is not None:
            self._trained.update(name for name, each in _weights.named_parameters(owner) if each.grad is not None)

    def _untrained(self, layout: list[_parting.Entry]) -> set[int]:
        """Where the script steps by hand, no gradient is ever seen, and none counts as untrained."""
        return {number for number, each in enumerate(layout) if self._trained and each.name not in self._trained}

    def _series_of(self, owner: Any, copies: Copies) -> _Series:
        """Replicas may each step layers of their own, and exchange them."""
        key = _samples.digest_of([copies.members, copies.layers, self._number and owner.process_group.group_name])
        if key not in self._series:  # An actor and a critic may look the same.
            _twins[key] += 1
            self._series[key] = _Series(f"{key:x}.{self._number or _twins[key]}", models.is_a(owner, models.ENGINE))
        return self._series[key]


def _some_values(copies: Copies) -> list[torch.Tensor]:
    count = max(_FEWEST_VALUES_OF_A_WEIGHT, _VALUES_OF_A_MODEL // len(copies.weights))
    return [fingerprints.some_values(each.values, count) for each in copies.weights]


def _fingerprints(copies: Copies) -> Download:
    return Download([fingerprints.fingerprint(each.values) for each in copies.weights])
