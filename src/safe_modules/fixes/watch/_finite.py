"""Notes each loss and gradient that is not finite, and looks at the weights now and then, and soon after such a one.

A bad loss alone is no finding, since a scaler or the script may skip its step. Once the weights are bad, every later
loss is too, so on each rank it began with the last unbroken run of steps that had a bad value.
"""

from __future__ import annotations

import collections
import functools
import math
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from safe_modules._probes import fingerprints
from safe_modules._runtime import job
from safe_modules._runtime.events import listing, spell_ranks
from safe_modules._runtime.state import Slot
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _progress, _weights
from safe_modules.fixes.watch._findings import Finding, announce, end_process

_STEPS_BETWEEN_DOWNLOADS, _ROOM = 16, 256
"""A copy to the host may have to queue behind a large one, so values are first gathered on the device."""

_SMALL = 1 << 16
_LONGEST_DELAY = 64

_MOST_BACKWARDS_OF_A_STEP = 64
"""A guess, for a script that steps by hand and zeroes its gradients in place."""

_STEPS_TO_ROLL_BACK = 8
"""A script may notice by itself, after the step or after a few bad losses."""

Label = tuple[int, str]
"""The backward pass, and "loss" or "gradient"."""


class Onset(NamedTuple):
    step: int
    what: str
    backward: int
    backward_of_the_job: int
    """The other two start again with each optimizer, as in a sweep."""


class BadWeights(NamedTuple):
    names: list[str]
    step: int
    last_finite_step: int


class _Checks:
    """Of one optimizer's or model's weights."""

    def __init__(self) -> None:
        self.schedule = _progress.Schedule()
        self.bad_looks = 0
        """In a row: the one that found them bad, and one for each step that has been taken on them since."""

        self.last_count = self.last_backward = self.last_finite_step = self.first_bad_step = 0
        self.delay = 1
        self.once_finite: set[str] = set()
        self.not_finite: dict[str, int] = {}
        """At the last look, each with the backward pass before it."""

        self.harmless: set[str] = set()
        """A loss has been finite although these were not."""

    @property
    def may_yet_roll_back(self) -> bool:
        return 0 < self.bad_looks <= _STEPS_TO_ROLL_BACK


_bad: collections.deque[Label] = collections.deque(maxlen=4096)
_gathered: dict[torch.device, tuple[tuple[Tensor, ...], list[Label]]] = {}
_downloads = fingerprints.Downloads()
_checks: Slot[_Checks] = Slot("checks")
_in_a_closure: Slot[int] = Slot("in a closure")
"""Optimizers whose step has begun before its forward, as under Lightning. The script has yet to see the loss."""

_ddp_in_use: Callable[[], Any] = type(None)

unsaid: list[BadWeights] = []
"""For the background thread, which asks the other ranks first."""

has_a_thread = False


def follow_a_gradient(watcher: Fix, ddp: Any, parameters: list[Tensor]) -> None:
    """A NaN flows back into the earliest layers, so one small parameter there shows it, before DDP averages it.

    The hook is on the node that DDP's reducer keeps alive, and goes with it. The parameter gains nothing.
    """
    small = next((each for each in parameters if each.numel() <= _SMALL and each.requires_grad), None)
    may_train = fingerprints.may_look() and not torch.is_inference_mode_enabled()
    if small is not None and may_train and not small.is_inference() and fingerprints.plain_values(small) is not None:
        hook = functools.partial(watcher.attempt, _gradient_arrives, weakref.ref(ddp))
        torch.autograd.graph.get_gradient_edge(small).node.register_prehook(hook)


def _gradient_arrives(ddp: Callable[[], Any], gradients: tuple[Tensor | None, ...]) -> None:
    global _ddp_in_use
    if fingerprints.may_look():
        _ddp_in_use = ddp
        _note(gradients[0], "gradient")


def before_backward(watcher: Fix, roots: Any) -> None:
    _downloads.collect()
    if len(roots) == 1 and isinstance(roots[0], Tensor) and not roots[0].is_nested and roots[0].numel() == 1:
        _note(roots[0], "loss")
    for stepper, step in () if _in_a_closure.is_empty() else _in_a_closure.items():
        _in_a_closure.pop(stepper)
        _confirm(watcher, stepper, step)
    if _progress.latest.have_stopped() and (ddp := _ddp_in_use()) is not None:
        if _progress.backwards % _STEPS_BETWEEN_DOWNLOADS == 0:
            _download_gathered()
        step = _progress.latest.step_of(_progress.backwards)
        if not _checks.ensure(ddp, _Checks).may_yet_roll_back:
            _check(watcher, ddp, _progress.backwards, step)
        # A step has passed once the gradients are gone.
        elif _progress.backwards % _MOST_BACKWARDS_OF_A_STEP == 0 or not _weights.has_gradients(ddp):
            _confirm(watcher, ddp, step)


def before_step(watcher: Fix, stepper: Any, steps: _progress.Steps) -> None:
    if steps.has_gradients:
        _confirm(watcher, stepper, steps.count + 1)
    elif (checks := _checks.get(stepper)) is not None and checks.may_yet_roll_back:
        _in_a_closure.set(stepper, steps.count + 1)


def _confirm(watcher: Fix, owner: Any, step: int) -> None:
    if (checks := _checks.get(owner)) is not None and checks.may_yet_roll_back:
        _look(watcher, owner, step, confirms=True)


def after_step(watcher: Fix, stepper: Any, steps: _progress.Steps) -> None:
    if steps.count == 1 and (ddp := _ddp_in_use()) is not None:  # Its micro-batches may have been taken for steps.
        _checks.pop(ddp)
    if steps.count % _STEPS_BETWEEN_DOWNLOADS == 0:
        _download_gathered()
    _downloads.collect()
    _check(watcher, stepper, steps.count, steps.count + 1)


def _note(tensor: Any, what: str) -> None:
    with torch._C.DisableTorchFunction():  # All of `looking` that detached values need, in a tenth of its time.
        if (values := fingerprints.plain_values(tensor)) is None:
            return
        value = values.view(()) if values.numel() == 1 else values.sum(dtype=torch.float32)
        if value.is_cpu:
            _keep_the_bad([(_progress.backwards, what)], value.view(1).tolist())
            return
        if value.device not in _gathered:
            _gathered[value.device] = torch.zeros(_ROOM, dtype=torch.float32, device=value.device).unbind(), []
        places, labels = _gathered[value.device]
        places[len(labels)].copy_(value)  # A reference would keep its storage, which a graph's replay may reuse.
        labels.append((_progress.backwards, what))
    if len(labels) == _ROOM:
        _download_gathered()


def _download_gathered() -> None:
    for places, labels in _gathered.values():
        if labels:
            with fingerprints.looking():
                download = fingerprints.Download(places[: len(labels)])
            _downloads.add(functools.partial(_keep_the_bad, labels.copy()), download)
            labels.clear()


def _keep_the_bad(labels: list[Label], values: list[float]) -> None:
    _bad.extend(label for label, value in zip(labels, values, strict=True) if not math.isfinite(value))


def _check(watcher: Fix, owner: Any, count: int, step: int) -> None:
    """The weights are those with which `step` begins."""
    checks = _checks.ensure(owner, _Checks)
    is_suspect = bool(_bad) and _bad[-1][0] >= checks.last_backward and count >= checks.last_count + checks.delay
    is_due = checks.schedule.is_due(count)
    if not (is_due or (is_suspect and not checks.bad_looks)):
        return
    # A scaler overflows again and again, so each look that it causes makes the next come later.
    checks.delay = min(2 * checks.delay, _LONGEST_DELAY) if is_suspect else 1
    checks.last_count, checks.last_backward = count, _progress.backwards
    _look(watcher, owner, step, confirms=False)


def _look(watcher: Fix, owner: Any, step: int, confirms: bool) -> None:
    _download_gathered()
    with fingerprints.looking():
        weights = _weights.weights_of(owner)
        download = fingerprints.Download([fingerprints.largest(each.values) for each in weights])
    names = [each.name for each in weights]
    judge = functools.partial(_judge, watcher, _checks.ensure(owner, _Checks), confirms)
    _downloads.add(functools.partial(judge, names, step, _progress.backwards), download)
    _downloads.collect()


def _judge(
    watcher: Fix, checks: _Checks, confirms: bool, names: list[str], step: int, backward: int, values: list[float]
) -> None:
    """A weight may be infinite on purpose, as a mask is, or never have been initialised, if nothing uses it."""
    losses_are_bad = all((number, "loss") in _bad for number in (backward, max(backward - 1, 1)))
    largest = dict(zip(names, values, strict=True))
    if (backward, "loss") not in _bad:
        checks.harmless.update(name for name, seen_at in checks.not_finite.items() if seen_at < backward)
    checks.not_finite = {name: backward for name, value in largest.items() if math.isnan(value) or value == math.inf}

    def is_bad(name: str) -> bool:
        signs = name in checks.once_finite, losses_are_bad and name not in checks.harmless
        return any(signs) if math.isnan(largest[name]) else all(signs)

    bad = list(filter(is_bad, checks.not_finite))
    checks.once_finite.update(name for name, value in largest.items() if math.isfinite(value))
    checks.first_bad_step = checks.first_bad_step if checks.bad_looks else step
    checks.bad_looks = max(checks.bad_looks + confirms, 1) if bad else 0
    if not bad:
        checks.last_finite_step = step
    elif confirms and checks.bad_looks == _STEPS_TO_ROLL_BACK + 1:
        unsaid.append(BadWeights(bad, checks.first_bad_step, checks.last_finite_step))
        if not has_a_thread:
            say_alone(watcher)


def onset() -> Onset | None:
    """Of the last unbroken run of bad steps of the latest optimizer. Any thread may ask."""
    found, steps = None, _progress.latest
    for backward, what in reversed(_bad.copy()):
        step = steps.step_of(backward)
        if backward <= steps.first_backward or (found is not None and step < found.step - 1):
            break
        found = Onset(step, what, backward - steps.first_backward, backward)
    return found


def say_alone(watcher: Fix) -> None:
    """With no way to ask the other ranks."""
    rank, size = job.place()
    while unsaid:
        finding = explain(unsaid.pop(), {rank or 0: onset()}, size)
        may_speak = (rank or 0) < job.FEW_RANKS or job.is_on(job.STOP_VARIABLE)
        if may_speak and (cause := announce(watcher, finding)) is not None:
            end_process(cause)


def explain(weights: BadWeights, answers: dict[int, Onset | None], size: int) -> Finding:
    # A run that has ended before the weights were last seen finite is only a skipped batch.
    onsets = {rank: each for rank, each in answers.items() if each and each.step >= weights.last_finite_step - 2}
    lines = [f"the weights are no longer finite: {listing(weights.names, 3)}."]
    fields: dict[str, Any] = {"parameters": weights.names[:100], "ranks": [], "step": weights.step, "what": "weights"}
    if not onsets:
        since = f"after step {weights.last_finite_step - 1} and " * (weights.last_finite_step > 1)
        lines.append(f"It began {since}before step {weights.step}. No loss showed it, so look at the optimizer.")
        return Finding("\n  ".join(lines), fields)
    first = min(onsets.values(), key=lambda each: (each.step, each.what != "loss"))
    ranks = sorted(rank for rank, each in onsets.items() if each[:2] == first[:2])
    when = f"step {first.step}" + f" (backward pass {first.backward})" * (first.backward != first.step)
    if len(answers) == 1 < size:
        lines.append(f"On this rank the {first.what} was first not finite in {when}. The others could not be asked.")
    elif len(ranks) == len(answers):
        where = " on every rank at once" * (size > 1) if len(answers) == size else " on every rank that answered"
        lines.append(f"The {first.what} was first not finite in {when}{where}.")
        if first.what == "loss" and first.step > 1:
            lines.append(f"Look at that step's batch, and at the gradient and update of step {first.step - 1}.")
    else:
        lines.append(f"It began in {when} on {spell_ranks(ranks)}, whose {first.what} was the first not to be finite.")
        lines.append("Look at that batch." if first.what == "loss" else "Its loss was finite, so look at its backward.")
    return Finding("\n  ".join(lines), fields | {"ranks": ranks, "step": first.step, "what": first.what})
