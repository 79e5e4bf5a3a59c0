"""Does the job learn anything: are its weights finite, do they get gradients, and do they move?"""

from __future__ import annotations

import itertools
import math

from safe_modules._check.judges import Finding, count, gravest, not_checked, note, some, verified, wrong
from safe_modules._check.trace import Run, Trace

_STEPS_OF_A_WHOLE_JOB, _MANY_STEPS = 8, 32
"""In fewer, rewards that are all equal or a warm-up may rightly leave the weights as they are."""

_STEPS_FOR_A_LAYER = 4
"""Adapters that start at zero give the layers before them no gradient at first."""


def judge(run: Run, with_short_epochs: Run | None) -> Finding:
    if trouble := run.trouble("steps"):
        return not_checked(trouble)
    modes = [_judge_mode(each.trainers[0]) for each in (run, with_short_epochs) if each and each.trainers]
    if found := next(filter(None, map(_judge_finite, run.trainers)), None):
        return found
    updates = [step.update for trace in run.trainers for step in trace.steps]
    steps = count(run.step_count, "step")
    if run.step_count < 2:
        return gravest([*modes, not_checked("it takes two steps to see the weights move")])
    grave = wrong if run.step_count >= (_STEPS_OF_A_WHOLE_JOB if run.ran_to_its_end else _MANY_STEPS) else note
    if names := [name for trace in run.trainers for name in trace.steps[-1].update.not_finite]:
        return gravest([*modes, not_checked(f"{names[0]} holds NaN, and no loss shows whether it is used")])
    first, last = (run.trainers[0].steps[each].update.weights for each in (0, -1))
    is_moved_otherwise = not any(x.before != x.after for x in updates) and any(first.get(x) != last[x] for x in last)
    clears_its_gradients = all(each.before != each.after and not each.gradient_marks for each in updates)
    if updates[0].optimizer is None or is_moved_otherwise or clears_its_gradients:
        return gravest([*modes, verified(f"the weights had no NaN, and changed over {steps}")])
    if not any(each.has_gradient for each in updates):
        cause = "The loss does not depend on the weights that the optimizer holds, or their gradients are cleared."
        return grave(
            f"every gradient was zero or missing in each of {steps}", cause, "Look at the loss and its inputs."
        )
    if all(each.before == each.after for each in updates):
        is_explained = any(each.is_low_precision for each in updates) or not any(any(x.rates) for x in updates)
        cause = "The learning rate is 0, or so small that every update is lost in rounding."
        return (note if is_explained else grave)(f"no weight changed in {steps}", cause, "Look at the rate.")
    return gravest([*modes, _judge_idle(run), verified(f"the weights had no NaN, got gradients and moved, in {steps}")])


def _judge_finite(trace: Trace) -> Finding | None:
    """A weight that nothing uses may be NaN, and a script may roll back."""
    bad = list(itertools.takewhile(lambda step: step.update.not_finite, reversed(trace.steps)))[::-1]
    loss = trace.backwards[-1].loss if trace.backwards else None
    if not bad or loss is None or math.isfinite(loss):
        return None
    names, step = bad[0].update.not_finite, bad[0].number
    evidence = f"on rank {trace.rank}, {some(names)} {'is' if len(names) == 1 else 'are'} NaN"
    if step == 1:
        cause = "They were never initialized, as after to_empty(), or were loaded so."
        return wrong(f"{evidence} from the start", cause, "Initialize or load every parameter and buffer.")
    cause = "An operation is outside its domain, no label counts, or the rate is too high."
    return (wrong if step == 2 else note)(f"{evidence} after step {step - 1}", cause, "Look at that step's batch.")


def _judge_idle(run: Run) -> Finding | None:
    """A rank has only its own shard's gradient, and its own batches' experts."""
    held, active = set[str](), set[str]()
    for step in (step for trace in run.trainers for step in trace.steps if step.update.coverage):
        held |= step.update.idle
        active |= step.update.active
    moving = sum(any(step.update.rates) for step in run.trainers[0].steps)
    idle, layouts = sorted(held - active), {name: x for trace in run.trainers for name, x in trace.layouts.items()}
    # A bias's gradient alone may cancel, as a critic's last one does.
    if moving < _STEPS_FOR_A_LAYER or not any(len(layouts[name].shape) > 1 for name in idle):
        return None
    cause = "A detach() or no_grad() lies between them and the loss, or the loss has no use for them."
    evidence = f"{some(idle)} got no gradient in {count(run.step_count, 'step')}"
    return note(evidence, cause, "If that is meant, freeze them.")


def _judge_mode(trace: Trace) -> Finding | None:
    """Only calls that a step followed, of models that are being trained."""
    calls = [call for step in trace.steps for call in step.calls]
    if not calls or not (own := [each for each in calls if each.model == calls[0].model])[-1].is_in_eval:
        return None
    first = len(own) - len(list(itertools.takewhile(lambda call: call.is_in_eval, reversed(own))))
    cure = "Call model.train() before training, and after each evaluation."
    if not first:
        cause = "Its dropout and batch norm are off, as from_pretrained() leaves them. That is right if it is meant."
        return note(f"{own[0].model} is trained in eval mode", cause, cure)
    if (
        len(own) - first < 2
        or own[first].evaluations == own[first - 1].evaluations
        or any(x.is_in_eval for x in own[:first])
    ):
        return None
    evidence = f"{own[0].model} is trained in eval mode ever since its first evaluation"
    has_rollouts = len({each.evaluations for each in own[first:]}) == len(own) - first  # As a stage of RL has.
    return (note if has_rollouts else wrong)(evidence, "Its dropout and batch norm stay off.", cure)
