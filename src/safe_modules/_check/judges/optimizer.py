"""Does the optimizer hold the model's parameters, and use each gradient once?"""

from __future__ import annotations

import collections

from safe_modules._check.judges import Finding, count, gravest, not_checked, note, some, verified, wrong
from safe_modules._check.trace import Run, Step, Trace

_FEW_MOVE = 0.2


def judge(run: Run) -> Finding:
    if trouble := run.trouble("steps"):
        return not_checked(trouble)
    found: list[Finding | None] = []
    held: dict[int | None, int] = {}
    for trace in run.trainers:
        by_optimizer: dict[int | None, list[Step]] = collections.defaultdict(list)
        for step in trace.steps:
            if step.update.coverage is not None:
                by_optimizer[step.update.optimizer].append(step)
                held[step.update.optimizer] = step.update.coverage.held
        for steps in by_optimizer.values():
            found += [
                _judge_coverage(trace, steps),
                _judge_reuse(steps) if trace.backwards else None,
                _judge_loss(trace, steps),
                _judge_rate(steps),
                _judge_rounding(steps),
            ]
    if not held:
        return not_checked("the weights change, but no step of a torch optimizer was seen")
    if not any(held.values()):
        return gravest([*found, not_checked("it holds no parameter of a model that was seen to be called")])
    parameters, steps_taken = count(sum(held.values()), "parameter"), count(run.step_count, "step")
    if not any(trace.backwards for trace in run.trainers):
        return gravest([*found, verified(f"it held {parameters} in {steps_taken}; the script sets the gradients")])
    if not any(step.update.usage.since for trace in run.trainers for step in trace.steps):
        return gravest([*found, verified(f"it held {parameters} in {steps_taken}; DeepSpeed clears the gradients")])
    return gravest([*found, verified(f"it held {parameters}, and used no gradient twice in {steps_taken}")])


def _judge_coverage(trace: Trace, steps: list[Step]) -> Finding | None:
    coverages = [step.update.coverage for step in steps if step.update.coverage is not None]
    last = coverages[-1]
    if last.doubled:
        return wrong(f"it lists {some(last.doubled)} twice", "A tied weight then takes two steps.", "List it once.")
    # One that changes all the same is updated in some other way.
    unheld = [name for name in last.unheld if len({step.update.weights.get(name) for step in trace.steps}) == 1]
    if not unheld or len(steps) < 2:
        return None
    evidence = f"{some(unheld)} get{'s' * (len(unheld) == 1)} a gradient, and no optimizer updates"
    evidence += " it" if len(unheld) == 1 else " them"
    orphans = min((coverage.orphans for coverage in coverages), key=len)
    shapes = [last.unheld[name] for name in unheld]
    # A head that was replaced keeps all but its first dimension.
    were_replaced = sorted(shape[1:] for shape in shapes) == sorted(shape[1:] for shape in orphans)
    if orphans and (not last.held or were_replaced):
        return wrong(
            f"{evidence}; the optimizer holds {count(len(orphans), 'tensor')} that the model no longer has",
            "Sharding, moving or replacing a layer made new parameters after the optimizer was built.",
            "Build the optimizer last, from the model that is called.",
        )
    return note(evidence, "They were left out of the optimizer.", "Add them, or freeze them to save their gradients.")


def _judge_reuse(steps: list[Step]) -> Finding | None:
    if not (step := next((step for step in steps if step.update.usage.reused), None)):
        return None
    names = some(sorted(step.update.usage.reused))
    evidence = f"step {step.number}, at {step.update.line}, used the gradient of {names} again"
    if not step.backwards:
        cause = "Two steps follow one backward pass, or two optimizers hold one parameter."
        return wrong(evidence, cause, "Step each parameter once for each gradient.")
    cause = "The gradients are not cleared, so each backward pass adds to those of earlier steps."
    return wrong(evidence, cause, "Call optimizer.zero_grad() once for each step.")


def _judge_loss(trace: Trace, steps: list[Step]) -> Finding | None:
    """Only what happens in every step: a script may well skip a bad batch."""
    if len(steps) < 2:
        return None
    updates = [step.update for step in steps]  # One that has moved the weights may have cleared its own gradients.
    if all(each.usage.wiped and each.before == each.after and not any(each.gradient_marks) for each in updates):
        evidence = f"the gradients were gone before each step, at {steps[0].update.line}"
        return wrong(evidence, "zero_grad() comes between backward() and step().", "Move it after the step.")
    lost = [_thrown_away(trace, step) for step in steps]
    if sum(map(bool, lost)) < max(2, len(steps) * 2 / 3):
        return None
    step, backwards = next((step, each) for step, each in zip(steps, lost, strict=True) if each)
    line = trace.backwards[backwards[0]].line
    evidence = (
        f"step {step.number} went without {count(len(backwards), 'backward pass')} at {line}, and so did later ones"
    )
    is_one_loop = trace.backwards[backwards[0]].callers == trace.backwards[step.backwards.stop - 1].callers
    batches = [call.inputs for call in step.calls]
    is_for_the_input = any(call.has_input_gradient for call in step.calls[:1])  # As in adversarial training.
    if is_one_loop and len(set(batches)) == len(batches) and not is_for_the_input:
        cause = "zero_grad() runs before each micro-batch, so only the last one counts."
        return wrong(evidence, cause, "Clear the gradients only after a step.")
    cause = "Their gradients are cleared unused. That is right if the script only looks at them."
    return note(evidence, cause, "Otherwise clear the gradients only after a step.")


def _thrown_away(trace: Trace, step: Step) -> list[int]:
    """Not those that another optimizer or a loss scaler had first, or that moved the weights or were put back."""
    if step.update.usage.edited:
        return []
    pairs = (
        (index, trace.backwards[index], trace.backwards[index + 1]) for index in sorted(step.update.usage.discarded)
    )
    return [index for index, one, after in pairs if (one.moment, one.weights) == (after.moment, after.weights)]


def _judge_rate(steps: list[Step]) -> Finding | None:
    if len(steps) < 3 or not all(step.update.rates and not any(step.update.rates) for step in steps):
        return None
    evidence = f"the learning rate was 0 in each of {count(len(steps), 'step')}"
    return note(evidence, "A warm-up starts at 0, and may never be stepped.", "Call scheduler.step() after each step.")


def _judge_rounding(steps: list[Step]) -> Finding | None:
    update = max((step.update for step in steps), key=lambda update: update.share_moved or 0)
    is_warming_up = len(steps) < 2 or steps[-1].update.rates > steps[-2].update.rates
    if update.share_moved is None or update.share_moved >= _FEW_MOVE or is_warming_up or not any(update.rates):
        return None
    return note(
        f"at most {update.share_moved:.0%} of the half-precision weights changed in a step",
        f"An update at a rate of {max(update.rates):.1g} is mostly lost in rounding.",
        "Keep the weights in float32, and use autocast or mixed precision.",
    )
