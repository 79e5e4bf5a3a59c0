"""The size of the gradient, which the comparison with one process leaves free."""

from __future__ import annotations

import itertools
import math

from safe_modules._check.judges import Finding, note, wrong
from safe_modules._check.judges.comparison import Moment, moments, number
from safe_modules._check.replay.plan import Outcome, Plan, Task
from safe_modules._check.trace import Run

_CLOSE = 0.03
_DIVIDE = "Divide each loss by the number of micro-batches in a step."


def judge_clipping(run: Run) -> Finding | None:
    for moment in moments(run):
        for (one, step), (other, others) in itertools.pairwise(moment.items()):
            for name, factor in step.update.usage.factors.items():
                theirs = others.update.usage.factors.get(name, factor)
                # In half precision, a few clipped values pass for a small factor.
                is_alike = math.isclose(factor, theirs, rel_tol=0.1 if step.update.is_low_precision else 0.02)
                if other in step.layouts[name].team and not is_alike:
                    return wrong(
                        f"in step {number(moment)}, the shards of {name} were scaled by {factor:.3g} on rank {one} and "
                        f"by {theirs:.3g} on rank {other}",
                        "A plain clip_grad_norm_ or GradScaler sees only its own rank's shards.",
                        "Use FSDP's own clip_grad_norm_ method, or accelerator.clip_grad_norm_.",
                    )
    return None


def judge_loss(
    run: Run, moment: Moment, plan: Plan, outcomes: dict[Task, Outcome], at_step: float | None, settled: float | None
) -> Finding | None:
    """Where the model returns its mean loss, the weights that the micro-batches get must add up to one.

    The two factors are the gradient over the replay's, at the step and as the last backward pass left it.
    """
    total, lines, calls = 0.0, set(), 0
    for trace in run.trainers:
        step = moment[trace.rank]
        backwards = range(max(step.update.usage.since.values(), default=step.backwards.start), step.backwards.stop)
        for backward in (trace.backwards[index] for index in backwards):
            if len(backward.output_gradients) != 1 or not backward.loss_weights:
                return None
            ((call, weight),) = backward.loss_weights.items()
            if (share := outcomes[plan[trace.rank, call].task].share_of_the_mean) is None:
                return None
            total += weight * share / len(moment)
            lines.add(backward.line)
            calls += 1
    # Under ZeRO there is only the gradient at the step, which clipping may have made smaller.
    total *= settled or max(at_step or 1, 1)
    micro_batches, ranks, later = calls // len(moment), len(moment), (at_step or 1) / (settled or 1)
    if len(lines) != 1 or any(math.isclose(each, 1, rel_tol=_CLOSE) for each in (total, total * later)):
        return None
    reasons = {
        micro_batches * ranks: "accumulation steps times ranks",
        ranks: "ranks",
        micro_batches: "accumulation steps",
    }
    for factor, reason in reasons.items():
        evidence = f"in step {number(moment)}, the gradient is {{}} that of the mean loss, by the number of {reason}"
        if math.isclose(total, factor, rel_tol=_CLOSE):
            evidence = evidence.format(f"{factor} times")
            if "Trainer" in run.facts:
                cause = "Trainer takes the model to divide by num_items_in_batch, which it accepts and ignores."
                return wrong(evidence, cause, "Set trainer.model_accepts_loss_kwargs = False.")
            return note(evidence, "The mean losses are added, which is right for separate tasks.", _DIVIDE)
        if math.isclose(total * factor, 1, rel_tol=_CLOSE):
            cause = "The script and a library may both divide the loss. A short last step or a weight does so too."
            return note(evidence.format(f"1/{factor} of"), cause, "Divide it once.")
    return None


def judge_sum_of_means(run: Run) -> Finding | None:
    """Where the script computes the loss, it may mean the sum."""
    trace = run.trainers[0]
    for step in trace.steps[:2]:
        usage = step.update.usage
        backwards = trace.backwards[max(usage.since.values(), default=step.backwards.start) : step.backwards.stop]
        is_accumulation = len(backwards) > 1 and len({each.line for each in backwards}) == 1 and not usage.reused
        is_divided = any(math.isclose(each * len(backwards), 1, rel_tol=_CLOSE) for each in usage.factors.values())
        divisors = {each.divisors for each in backwards}
        if is_accumulation and divisors == {(len(backwards),) * 2}:
            evidence = f"step {step.number} divides each of its {len(backwards)} mean losses by {len(backwards)} twice"
            return note(
                evidence, "The script divides it, and so does accelerator.backward.", "Leave it to the library."
            )
        if is_accumulation and usage.factors and divisors == {()} and not is_divided:
            evidence = f"step {step.number} adds up {len(backwards)} mean losses at {backwards[0].line}, undivided"
            return note(evidence, f"The gradient is {len(backwards)} times that of the joint batch.", _DIVIDE)
    return None
