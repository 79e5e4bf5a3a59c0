"""Takes fingerprints of replicated weights, for the ranks to compare.

They are taken as a step begins. By then a script has undone any noise or trial step of its own, and ranks that each
step a share have exchanged it. The schedule goes by backward passes, so a rank that skips a step stays on it. Samples
are compared only if the ranks have also made the same number of collectives.
"""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import torch.distributed as dist

from safe_modules._probes import fingerprints, models
from safe_modules._probes.parting import Cause, cause_in_the_setup
from safe_modules._runtime import job
from safe_modules._runtime.events import listing, spell_ranks
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _progress, _samples, _weights
from safe_modules.fixes.watch._findings import Finding

_PIPELINE = "deepspeed.runtime.pipe.engine.PipelineEngine"
_HOOKS = "torch.distributed.algorithms.ddp_comm_hooks"
_AVERAGING_HOOKS = (f"{_HOOKS}.default_hooks", f"{_HOOKS}.powerSGD_hook")


class _Replicated:
    """A DDP module, a DeepSpeed engine, an FSDP1 model, or an optimizer of DTensors."""

    def __init__(self, reduced: set[int] | None = None) -> None:
        self.reduced = reduced
        """The ids of the parameters that DDP's reducer knows."""

        self.is_armed, self.reductions, self.last_reduction = False, 0, 0
        self.may_differ = False
        """It has taken a step on gradients that were not averaged, as local SGD does."""

        self.has_an_optimizer = False
        self.schedule, self.samples = _progress.Schedule(), 0
        self.series: dict[int, str] = {}

    def count_reduction(self) -> bool:
        """DDP arms its reducer before a backward. `torch.ddp-unused-parameters` may do so as that backward ends."""
        if was_armed := self.is_armed:
            self.is_armed, self.reductions, self.last_reduction = False, self.reductions + 1, _progress.backwards
        return was_armed


_ddps: Slot[_Replicated] = Slot("ddps")
_others: Slot[_Replicated] = Slot("replicated")
_stepped: Slot[tuple[int, list[weakref.ref[Any]]]] = Slot("stepped")
_twins: collections.Counter[int] = collections.Counter()
_downloads: list[tuple[fingerprints.Download, Any]] = []


def note_ddp(ddp: Any, parameters: Any) -> None:
    if ddp.process_group.size() > 1:
        _ddps.set(ddp, _Replicated(set(map(id, parameters))))
        _weights.note_model(ddp)


def note_armed(reducer: Any) -> None:
    for ddp, state in _ddps.items():
        state.is_armed |= getattr(ddp, "reducer", None) is reducer


def before_backward(watcher: Fix) -> None:
    _collect()
    for ddp, state in _ddps.items():
        if state.count_reduction() and not state.has_an_optimizer and _progress.latest.have_stopped():
            _sample(watcher, ddp, state, state.reductions, _progress.backwards, [])
    for root in _weights.fsdp1_roots():
        if root._sync_gradients:
            _others.ensure(root, _Replicated).last_reduction = _progress.backwards


def before_step(watcher: Fix, stepper: Any, steps: _progress.Steps) -> None:
    _collect()
    if not job.has_own_group() or not (passes := _progress.backwards - steps.first_backward):
        return
    groups = getattr(getattr(stepper, "basic_optimizer", stepper), "param_groups", [])
    # To make an optimizer's state, torch steps with a rate of zero, before it has loaded the weights.
    if steps.count or any(group.get("lr") != 0 for group in groups if isinstance(group.get("lr"), int | float)):
        for owner, state in _replicated_by(stepper):
            _sample(
                watcher, owner, state, passes if state.reduced is None else state.reductions, steps.count + 1, groups
            )


def after_step(stepper: Any, steps: _progress.Steps) -> None:
    for owner, state in _replicated_by(stepper) if steps.has_gradients and job.has_own_group() else ():
        if models.is_a(owner, models.ENGINE):  # 1-bit Adam turns it off. A pipeline averages by itself.
            state.may_differ |= not owner.enable_backward_allreduce and not models.is_a(owner, _PIPELINE)
        elif owner is not stepper:
            state.may_differ |= state.last_reduction <= steps.last_backward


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
    if any(map(_weights.is_replicated, parameters)):
        yield stepper


def _copies(owner: Any, state: _Replicated) -> Iterator[_weights.Copies]:
    """None where the script has chosen something after which they may differ."""
    if models.is_a(owner, models.FSDP1):
        if all(unit._comm_hook is None for unit in _weights.fsdp1_units(owner)):
            yield from _weights.copies_in_fsdp1(owner)
    elif models.is_a(owner, models.ENGINE):
        yield from _weights.copies_in_wrapper(owner, None)
    elif not models.is_a(owner, models.DDP):
        yield from _weights.copies_in_dtensors(owner)
    # A rank that has joined early misses its optimizer's updates, and comes back with other momentum.
    elif not owner._join_config.enable and all(_averages(owner, *each) for each in getattr(owner, "_comm_hooks", ())):
        yield from _weights.copies_in_wrapper(owner, state.reduced)


def _averages(ddp: Any, hook: Any, state: Any) -> bool:
    is_torchs = getattr(hook, "__module__", None) in _AVERAGING_HOOKS and "." not in getattr(hook, "__qualname__", ".")
    group = getattr(state, "process_group", state)
    return is_torchs and any(group is each for each in (None, ddp.process_group, dist.group.WORLD))


def _sample(watcher: Fix, owner: Any, state: _Replicated, count: int, step: int, groups: list[dict[str, Any]]) -> None:
    if state.may_differ or not state.schedule.is_due(count):
        return
    state.samples += 1
    with fingerprints.looking():
        for copies in (each for each in _copies(owner, state) if each.weights and len(each.members) > 1):
            shapes = _samples.digest_of([copies.members, [each.values.shape for each in copies.weights]])
            if shapes not in state.series:  # An actor and a critic may look the same.
                _twins[shapes] += 1
                state.series[shapes] = f"{shapes:x}.{_twins[shapes]}"
            counts = [models.collective_count(group) for group in copies.groups]
            position = f"{count}.{step if None in counts else sum(filter(None, counts))}"
            names = [each.name for each in copies.weights]
            explain = functools.partial(_explain, copies.library, names, step, state.samples == 1 and step <= 2)
            members = models.compact(copies.members)
            sample = _samples.Sample(watcher, state.series[shapes], position, members, step, 0, dict, explain)
            download = fingerprints.Download([fingerprints.fingerprint(each.values) for each in copies.weights])
            _downloads.append((download, (sample, _settings(groups))))
    _collect()


def _settings(groups: list[dict[str, Any]]) -> dict[str, int]:
    """Only plain values. To read a rate that is a tensor would be to wait for the device."""
    keys = {key for group in groups for key, value in group.items() if isinstance(value, int | float | tuple)}
    plain = {key: [group.get(key) for group in groups] for key in keys - {"params"}}
    return {str(key): _samples.digest_of(values) for key, values in plain.items() if not any(map(_is_deep, values))}


def _is_deep(value: Any) -> bool:
    return any(map(_is_deep, value)) if isinstance(value, tuple) else not isinstance(value, int | float | None)


def _collect() -> None:
    while _downloads and (values := _downloads[0][0].result()) is not None:
        sample, settings = _downloads.pop(0)[1]
        details: Any = functools.partial(dict, fingerprints=values, settings=settings, step=sample.step)
        _samples.offered.append(sample._replace(digest=_samples.digest_of(values), details=details))


def _explain(library: str, names: list[str], step: int, is_first: bool, difference: _samples.Difference) -> Finding:
    largest, *others = difference.sides
    parameters, settings, steps = [], [], set()
    if len(difference.details) == 2:
        one, other = difference.details.values()
        pairs = zip(names, one["fingerprints"], other["fingerprints"], strict=True)
        parameters = [name for name, mine, theirs in pairs if mine != theirs]
        settings = [key for key, value in one["settings"].items() if other["settings"].get(key, value) != value]
        steps = {one["step"], other["step"]}
    odd = sorted(rank for side in others for rank in side)
    if others and len(largest) > len(others[0]):
        who = f"{spell_ranks(odd)} {'has' if len(odd) == 1 else 'have'} other weights than {spell_ranks(largest)}"
    else:
        sides = difference.sides if others else [[rank] for rank in difference.details]
        who = f"the weights differ between {' and '.join(map(spell_ranks, sides[:2]))}" + ", among others" * (
            len(sides) > 2
        )
        odd = sorted(rank for side in sides for rank in side)
    first = difference.last_equal_step
    when = f"They were equal before step {first}, and differ before step {step}." if first else ""
    when = when or ("They differ from the start." if is_first else f"They differ before step {step}.")
    cause = cause_in_the_setup(library, is_first, settings) or _cause_in_the_run(len(parameters), len(names), steps)
    lines = [
        f"{who}, though {library} takes them for copies of one model.",
        *([f"Parameters: {listing(parameters, 4)}, of {len(names)}."] if parameters else []),
        when,
        f"Likely cause: {cause.text} {cause.cure}",
    ]
    fields = {"ranks": odd, "parameters": parameters[:100], "step": step, "last_equal_step": first, "cause": cause.text}
    return Finding("\n  ".join(lines), fields)


def _cause_in_the_run(differing: int, total: int, steps: set[int]) -> Cause:
    if len(steps) > 1:
        return Cause("Some ranks have skipped a step that others took.", "Let all ranks decide together to skip one.")
    if differing > total / 2:
        return Cause(
            "A rank clips, scales or adds to its gradients alone, or has loaded other weights or optimizer state.",
            "Treat them alike on every rank.",
        )
    return Cause(
        "A rank changes these weights or their gradients alone, or its memory is faulty.",
        "If the script treats them alike on every rank, test that rank's device.",
    )
