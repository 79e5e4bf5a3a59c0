"""Takes fingerprints of replicated weights, for the ranks to compare.

They are taken as a step begins and as it ends, and the ranks differ only if both do: a script may undo noise of its own
inside the step, or step a share and exchange it afterwards. A look at the end of the step before shows what the script
itself has written since. The schedule goes by backward passes, so a rank that skips a step stays on it. Samples are
compared only if the ranks have also made the same number of collectives.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch

from safe_modules._probes import fingerprints, models
from safe_modules._runtime import job
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _parting, _progress, _samples, _weights
from safe_modules.fixes.watch._copies import Copies, copies_in, is_replicated

_FIRST_VALUES, _MOST_ACCUMULATION = 16, 2048
_PIPELINE = "deepspeed.runtime.pipe.engine.PipelineEngine"


class _Replicated:
    """A DDP module, a DeepSpeed engine, an FSDP1 model, or an optimizer of DTensors."""

    def __init__(self, reduced: set[int] | None = None, number: int = 0) -> None:
        self.number = number
        """Among the DDP modules of its group, which all ranks build in one order."""

        self.reduced = reduced
        """The ids of the parameters that DDP's reducer knows."""

        self.is_armed, self.reductions, self.last_reduction = False, 0, 0
        self.may_differ = False
        """It has taken a step on gradients that were not averaged, as local SGD does."""

        self.is_local = self.has_been_local = False
        """Whether the last backward pass, and whether any, did not reduce its gradients."""

        self.has_an_optimizer = self.steps_on_local_gradients = False
        self.schedule, self.samples = _progress.Schedule(), 0
        self.series: dict[int, str] = {}
        self.unfinished: list[tuple[Any, ...]] = []
        """Samples that wait for their step's end."""

        self.sampled_by: _progress.Steps | None = None
        self.earlier: dict[object, list[fingerprints.Download]] = {}
        """The look before the next sample, by the layers that it is of."""

        self.written: dict[str, set[int]] = collections.defaultdict(set)
        """By series. It only grows, since rounding up and down may leave a fingerprint as it was."""

        self.count_at_last_step = self.count_per_step = 0

    def count(self, steps: _progress.Steps) -> int:
        """What the schedule goes by."""
        return _progress.backwards - steps.first_backward if self.reduced is None else self.reductions

    def count_reduction(self) -> bool:
        """DDP arms its reducer before a backward. `torch.ddp-unused-parameters` may do so as that backward ends."""
        if was_armed := self.is_armed:
            self.is_armed, self.reductions, self.last_reduction = False, self.reductions + 1, _progress.backwards
        return was_armed


_ddps: Slot[_Replicated] = Slot("ddps")
_constructed: Slot[bool] = Slot("constructed")
_others: Slot[_Replicated] = Slot("replicated")
_stepped: Slot[tuple[int, list[weakref.ref[Any]]]] = Slot("stepped")
_twins: collections.Counter[int | str] = collections.Counter()
_downloads = fingerprints.Downloads()


def note_a_new_ddp(ddp: Any) -> None:
    _constructed.set(ddp, True)


def note_ddp(ddp: Any, parameters: Any) -> None:
    """Not a copy, which one rank may make alone, as for a moving average."""
    if ddp.process_group.size() > 1 and _constructed.get(ddp):
        _twins[group := ddp.process_group.group_name] += 1
        _ddps.set(ddp, _Replicated(set(map(id, parameters)), _twins[group]))
        _weights.note_model(ddp)


def note_armed(reducer: Any) -> None:
    for ddp, state in _ddps.items():
        state.is_armed |= getattr(ddp, "reducer", None) is reducer


def before_backward(watcher: Fix) -> None:
    _downloads.collect()
    for ddp, state in _ddps.items():
        was_local, state.is_local = state.is_local, not state.count_reduction()
        has_no_steps = not state.has_an_optimizer and _progress.latest.have_stopped()
        if was_local and not state.has_an_optimizer and not state.may_differ:  # An unseen step may have used them.
            state.may_differ = has_no_steps and not _has_gradients(ddp)
        state.has_been_local |= state.is_local
        is_due = has_no_steps and not state.is_local and state.schedule.has_come(state.reductions)
        if is_due and _begins_a_step(ddp, state):
            if not state.earlier:
                _look_ahead_of_a_sample(ddp, state)
            elif _sample(watcher, ddp, state, state.reductions, _progress.backwards, []):
                _finish(ddp, state, looks_again=False)
    for root in _weights.fsdp1_roots():
        if root._sync_gradients:
            _others.ensure(root, _Replicated).last_reduction = _progress.backwards


def _begins_a_step(ddp: Any, state: _Replicated) -> bool:
    """The gradients are gone, so a step has passed unseen. Otherwise the job may be accumulating for its first."""
    # Where they are zeroed in place, local steps cannot be told from accumulation.
    return (_progress.backwards >= _MOST_ACCUMULATION and not state.has_been_local) or not _has_gradients(ddp)


def _has_gradients(model: Any) -> bool:
    return any(each.grad is not None for each in model.parameters())


def before_step(watcher: Fix, stepper: Any, steps: _progress.Steps) -> None:
    _downloads.collect()
    if not job.has_own_group() or _progress.backwards == steps.first_backward:
        return
    groups = getattr(getattr(stepper, "basic_optimizer", stepper), "param_groups", [])
    # To make an optimizer's state, torch steps with a rate of zero, before it has loaded the weights.
    if steps.count or any(group.get("lr") != 0 for group in groups if isinstance(group.get("lr"), int | float)):
        for owner, state in _replicated_by(stepper):
            state.steps_on_local_gradients = _has_local_gradients(owner, state, stepper, steps)
            if _sample(watcher, owner, state, state.count(steps), steps.count + 1, groups):
                state.sampled_by = steps


def after_step(stepper: Any, steps: _progress.Steps) -> None:
    for owner, state in _replicated_by(stepper) if job.has_own_group() else ():
        if state.sampled_by is steps:  # ZeRO's step gathers the weights, which hides that they differed.
            state.sampled_by = None
            _finish(owner, state, looks_again=not models.is_a(owner, models.ENGINE))
        if not steps.has_gradients:
            continue
        if models.is_a(owner, models.ENGINE):  # 1-bit Adam turns it off. A pipeline averages by itself.
            state.may_differ |= not owner.enable_backward_allreduce and not models.is_a(owner, _PIPELINE)
            continue
        # A closure makes the gradients inside the step, and an optimizer may clear them there.
        state.may_differ |= state.steps_on_local_gradients or _has_local_gradients(owner, state, stepper, steps)
        count, state.earlier = state.count(steps), {}
        state.count_per_step, state.count_at_last_step = count - state.count_at_last_step or state.count_per_step, count
        if state.schedule.has_come(count + state.count_per_step):
            _look_ahead_of_a_sample(owner, state)


def _has_local_gradients(owner: Any, state: _Replicated, stepper: Any, steps: _progress.Steps) -> bool:
    is_unreduced = steps.has_gradients and state.last_reduction <= steps.last_backward
    return owner is not stepper and is_unreduced and not state.may_differ and _has_gradients(owner)


def _replicated_by(stepper: Any) -> Iterator[tuple[Any, _Replicated]]:
    known = _stepped.get(stepper)
    if known is None or known[0] != _weights.generation:
        known = _stepped.set(stepper, (_weights.generation, list(map(weakref.ref, _find_owners(stepper)))))
    for owner in (reference() for reference in known[1]):
        if owner is not None:
            state = _ddps.get(owner) or _others.ensure(owner, _Replicated)
            state.has_an_optimizer = True
            if state.last_reduction < _progress.backwards:
                state.count_reduction()
            yield owner, state


def _find_owners(stepper: Any) -> Iterator[Any]:
    if models.is_a(stepper, models.ENGINE):
        yield stepper
        return
    parameters = _weights.parameters_of(stepper)
    stepped = set(map(id, parameters))
    yield from (ddp for ddp, state in _ddps.items() if not stepped.isdisjoint(state.reduced or ()))
    for root in _weights.fsdp1_roots():
        flats = [unit._handle.flat_param for unit in _weights.fsdp1_units(root) if models.replica_group(unit)]
        if any(id(each) in stepped for flat in flats for each in flat._params or [flat]):
            yield root
    if any(map(is_replicated, parameters)):
        yield stepper


def _look_ahead_of_a_sample(owner: Any, state: _Replicated) -> None:
    if not state.may_differ:
        with fingerprints.looking():
            state.earlier = {
                each.layers: [_fingerprints(each), fingerprints.Download(_first_values(each))]
                for each in copies_in(owner, state.reduced)
            }


def _sample(watcher: Fix, owner: Any, state: _Replicated, count: int, step: int, groups: list[dict[str, Any]]) -> bool:
    if state.may_differ or not state.schedule.is_due(count):
        return False
    earlier, state.earlier, state.samples, state.unfinished = state.earlier, {}, state.samples + 1, []
    with fingerprints.looking():
        for copies in copies_in(owner, state.reduced):
            counts = [models.collective_count(group) for group in copies.groups]
            position = f"{count}.{step if None in counts else sum(filter(None, counts))}"
            firsts = _first_values(copies)
            layout = [
                _parting.Entry(name, first.numel(), torch.finfo(first.dtype).eps)
                for (name, _), first in zip(copies.weights, firsts, strict=True)
            ]
            is_early = state.samples <= 2 and step <= 2
            about = _parting.Subject(copies.library, layout, step, is_early, sees_steps=state.has_an_optimizer)
            members = models.compact(copies.members)
            sample = _samples.Sample(watcher, _series(owner, state, copies), position, members, step, (), dict, about)
            before = earlier.get(copies.layers) or [fingerprints.Download([])] * 2
            offer = functools.partial(_offer, sample, state.written[sample.series], _parting.plain_settings(groups))
            state.unfinished.append((offer, *before, fingerprints.Download(firsts), _fingerprints(copies)))
    return True


def _series(owner: Any, state: _Replicated, copies: Copies) -> str:
    """Replicas may each step layers of their own, and exchange them. DDP modules are numbered within their group."""
    shapes = _samples.digest_of([copies.members, copies.layers, owner.process_group.group_name if state.number else ""])
    if shapes not in state.series:  # An actor and a critic may look the same.
        _twins[shapes] += 1
        state.series[shapes] = f"{shapes:x}.{state.number or _twins[shapes]}"
    return state.series[shapes]


def _first_values(copies: Copies) -> list[torch.Tensor]:
    return [fingerprints.first_values(each.values, _FIRST_VALUES) for each in copies.weights]


def _fingerprints(copies: Copies) -> fingerprints.Download:
    return fingerprints.Download([fingerprints.fingerprint(each.values) for each in copies.weights])


def _finish(owner: Any, state: _Replicated, looks_again: bool) -> None:
    unfinished, state.unfinished = state.unfinished, []
    with fingerprints.looking():
        afterwards = (
            [[_fingerprints(each)] for each in copies_in(owner, state.reduced)]
            if looks_again
            else [[]] * len(unfinished)
        )
    for (offer, *downloads), later in zip(unfinished, afterwards, strict=False):
        _downloads.add(offer, *downloads, *later)
    _downloads.collect()


def _offer(
    sample: _samples.Sample,
    written: set[int],
    settings: dict[str, int],
    earlier_fingerprints: list[int],
    earlier_values: list[float],
    values: list[float],
    *views: list[int],
) -> None:
    written |= _parting.unequal(views[0], earlier_fingerprints)
    seen = _parting.Seen(sample.step, settings, views[0], values, earlier_values, list(written))
    _samples.offered.append(sample._replace(digests=tuple(map(_samples.digest_of, views)), details=lambda: seen))
