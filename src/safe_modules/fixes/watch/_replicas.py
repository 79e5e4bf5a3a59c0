"""Follows replicated models, and decides when their weights are sampled for the ranks to compare.

The schedule goes by backward passes, so a rank that skips a step stays on it.
"""

from __future__ import annotations

import collections
import weakref
from collections.abc import Iterator
from typing import Any

from safe_modules._probes import models
from safe_modules._runtime import job
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _progress, _sampler, _weights
from safe_modules.fixes.watch._copies import is_replicated

_MOST_ACCUMULATION, _MOST_NEW_OPTIMIZERS = 2048, 3
_PIPELINE = "deepspeed.runtime.pipe.engine.PipelineEngine"


class _Replicated:
    """A DDP module, a DeepSpeed engine, an FSDP1 model, or an optimizer of DTensors."""

    def __init__(self, reduced: set[int] | None = None, number: int = 0) -> None:
        self.reduced = reduced
        """The ids of the parameters that DDP's reducer knows."""

        self.is_armed, self.reductions, self.last_reduction = False, 0, 0
        self.may_differ = False
        """It has taken a step on gradients that were not averaged, as local SGD does."""

        self.is_local = self.has_been_local = False
        """Whether the last backward pass, and whether any, did not reduce its gradients."""

        self.has_an_optimizer = self.steps_on_local_gradients = False
        self.schedule, self.sampler = _progress.Schedule(), _sampler.Sampler(reduced, number)
        self.sampled_by: _progress.Steps | None = None
        self._count_at_last_step = self._count_per_step = self._turn = self._turns = 0

    def ends_the_step_before_a_sample(self, steps: _progress.Steps) -> bool:
        """If the next step is like this one. Several optimizers may each take a turn, and the last one counts."""
        if (count := self.count(steps)) != self._count_at_last_step:
            self._count_per_step, self._count_at_last_step = count - self._count_at_last_step, count
            self._turns, self._turn = self._turn, 0
        self._turn += 1
        may_be_last = 0 <= self._turn - self._turns <= _MOST_NEW_OPTIMIZERS
        is_sampled = self.sampler.count > 0 and not self.may_differ  # Not all of a job's many optimizers are.
        return may_be_last and is_sampled and self.schedule.has_come(count + self._count_per_step)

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
_ddps_by_group: collections.Counter[str] = collections.Counter()


def note_a_new_ddp(ddp: Any) -> None:
    _constructed.set(ddp, True)


def note_ddp(ddp: Any, parameters: Any) -> None:
    """Not a copy, which one rank may make alone, as for a moving average."""
    if ddp.process_group.size() > 1 and _constructed.get(ddp):
        _ddps_by_group[group := ddp.process_group.group_name] += 1
        _ddps.set(ddp, _Replicated(set(map(id, parameters)), _ddps_by_group[group]))
        _weights.note_model(ddp)


def note_armed(reducer: Any) -> None:
    for ddp, state in _ddps.items():
        state.is_armed |= getattr(ddp, "reducer", None) is reducer


def before_backward(watcher: Fix) -> None:
    _sampler.downloads.collect()
    for ddp, state in _ddps.items():
        was_local, state.is_local = state.is_local, not state.count_reduction()
        has_no_steps = not state.has_an_optimizer and _progress.latest.have_stopped()
        if was_local and not state.has_an_optimizer and not state.may_differ:  # An unseen step may have used them.
            state.may_differ = has_no_steps and not _weights.has_gradients(ddp)
        state.has_been_local |= state.is_local
        if state.sampled_by is not None and state.sampled_by.is_open:
            state.sampler.look_inside_the_step(ddp)
        if not ddp.require_backward_grad_sync:
            state.sampler.look_at_trial(ddp, may_accumulate=True)
        elif was_local and state.sampler.has_looked_ahead and _weights.has_gradients(ddp):
            state.sampler.note_accumulation()
        is_due = not (state.is_local or state.may_differ) and state.schedule.has_come(state.reductions)
        if is_due and state.has_an_optimizer:
            state.sampler.look_at_backward(ddp)
        elif is_due and has_no_steps and _begins_a_step(ddp, state):
            if not state.sampler.has_looked_ahead:
                state.sampler.look_ahead(ddp)
            elif _sample(watcher, ddp, state, state.reductions, _progress.backwards, []):
                state.sampler.finish(ddp, looks_again=False)
    for root in _weights.fsdp1_roots():
        if root._sync_gradients:
            _others.ensure(root, _Replicated).last_reduction = _progress.backwards


def before_autograd_grad() -> None:
    for ddp, state in _ddps.items():
        if state.sampler.has_looked_ahead and _progress.is_the_scripts_own_call():
            state.sampler.look_at_trial(ddp, may_accumulate=False)


def _begins_a_step(ddp: Any, state: _Replicated) -> bool:
    """The gradients are gone, so a step has passed unseen. Otherwise the job may be accumulating for its first."""
    # Where they are zeroed in place, local steps cannot be told from accumulation.
    return (_progress.backwards >= _MOST_ACCUMULATION and not state.has_been_local) or not _weights.has_gradients(ddp)


def before_step(watcher: Fix, stepper: Any, steps: _progress.Steps) -> None:
    _sampler.downloads.collect()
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
            state.sampler.finish(owner, looks_again=not models.is_a(owner, models.ENGINE))
        if not steps.has_gradients:
            continue
        if models.is_a(owner, models.ENGINE):  # 1-bit Adam turns it off. A pipeline averages by itself.
            state.may_differ |= not owner.enable_backward_allreduce and not models.is_a(owner, _PIPELINE)
        else:  # A closure makes the gradients inside the step, and an optimizer may clear them there.
            state.may_differ |= state.steps_on_local_gradients or _has_local_gradients(owner, state, stepper, steps)
        state.sampler.forget_the_look()
        if state.ends_the_step_before_a_sample(steps):
            state.sampler.look_ahead(owner)


def _has_local_gradients(owner: Any, state: _Replicated, stepper: Any, steps: _progress.Steps) -> bool:
    is_unreduced = steps.has_gradients and state.last_reduction <= steps.last_backward
    return owner is not stepper and is_unreduced and not state.may_differ and _weights.has_gradients(owner)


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
    parameters = models.parameters_of(stepper)
    stepped = set(map(id, parameters))
    yield from (ddp for ddp, state in _ddps.items() if not stepped.isdisjoint(state.reduced or ()))
    for root in _weights.fsdp1_roots():
        flats = [unit._handle.flat_param for unit in _weights.fsdp1_units(root) if models.replica_group(unit)]
        if any(id(each) in stepped for flat in flats for each in flat._params or [flat]):
            yield root
    if any(map(is_replicated, parameters)):
        yield stepper


def _sample(watcher: Fix, owner: Any, state: _Replicated, count: int, step: int, groups: list[dict[str, Any]]) -> bool:
    if is_due := not state.may_differ and state.schedule.is_due(count):
        state.sampler.begin(watcher, owner, count, step, groups, sees_steps=state.has_an_optimizer)
    return is_due
