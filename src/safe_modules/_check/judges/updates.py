"""Do the clip and the optimizer's step do to the weights what they would in one process?"""

from __future__ import annotations

import collections
import math

from safe_modules._check.judges import Finding, count, gravest, not_checked, note, verified, wrong
from safe_modules._check.judges.comparison import Moment, moments
from safe_modules._check.records import Clip, Stepped
from safe_modules._check.replay.plan import Gap, Replay, UpdateOutcome
from safe_modules._check.trace import Run

_CLOSE, _CLOSE_FROM_A_REPLAY, _FAR = 0.02, 0.1, 0.25
"""Between close and far lies what quantized state, or an iteration in half precision, can explain."""

_SMALLEST_LIMIT = 1e-3
"""A script may make up for a loss scale by raising the clip's limit, but not to less than this."""


def judge(run: Run, replay: Replay) -> Finding:
    if trouble := run.trouble("steps"):
        return not_checked(trouble)
    clips = [_judge_clip(moment, rank) for moment in moments(run) for rank in moment]
    right: dict[str, float] = {}
    left_out: list[str] = []
    found: list[Finding | None] = [*clips]
    for task, outcome in replay.updates:
        left_out += [outcome.error] * bool(outcome.error)
        for (place, name), gap in outcome.gaps.items():
            step, size = task.steps[place], max(gap.size, gap.actual)
            if _is_close(gap) or _is_close_from_the_replay(gap):
                error = gap.error if _is_close(gap) else gap.error_from_replay or 0
                right |= {name: max(error / size, right.get(name, 0))} if size else {}
            elif doubt := _doubt(run, outcome, step.parameters[name], gap):
                left_out.append(f"the update of {name} differs, but {doubt}")
            else:
                found.append(_differs(name, step.number, step.parameters[name][0], gap))
    if len(right) <= len(left_out):
        reason = collections.Counter(left_out).most_common(1)[0][0] if left_out else _why_none(run, replay)
        return gravest([*found, not_checked(reason)])
    closeness = f"within {worst:.0e}" if (worst := max(right.values())) else "exactly"
    extent = f"the optimizer moved {count(len(right), 'parameter')} as in one process, {closeness}"
    extent += ", and so did the clip" * any(x.is_whole for step in run.trainers[0].steps for x in step.update.clips)
    return gravest([*found, verified("; ".join([extent, *left_out[:1]]))])


def is_not_given_the_gradient(replay: Replay) -> bool:
    """The library does a part of the optimizer's work on the gradient, and the update comes out right."""
    gaps = [gap for _, outcome in replay.updates for gap in outcome.gaps.values() if not _is_close(gap)]
    return bool(gaps) and all(map(_is_close_from_the_replay, gaps))


def _is_close(gap: Gap) -> bool:
    return gap.error <= _CLOSE * gap.size


def _is_close_from_the_replay(gap: Gap) -> bool:
    return gap.error_from_replay is not None and gap.error_from_replay <= _CLOSE_FROM_A_REPLAY * gap.actual


def _why_none(run: Run, replay: Replay) -> str:
    if any(outcome.gaps for _, outcome in replay.updates):
        return "no weight moved in the first steps"
    if not any(step.update.recording for trace in run.trainers for step in trace.steps):
        return run.trouble("updates", "replay") or "no step of a torch optimizer followed a call of a model"
    return replay.why_not if replay.update_tasks else "the optimizer holds no parameter of a model that was called"


def _doubt(run: Run, outcome: UpdateOutcome, pieces: list[Stepped], gap: Gap) -> str:
    error = gap.error if gap.error_from_replay is None else min(gap.error, gap.error_from_replay)
    reasons = {
        "the optimizer had state before its first step": "optimizer with state" in run.facts,
        "the optimizer looks at all parameters together": outcome.couples_parameters,
        "the optimizer draws random numbers": outcome.draws,
        "it is not finite": not math.isfinite(error + gap.size),
        "by no more than rounding may explain": error <= max(_FAR * max(gap.size, gap.actual), 2 * gap.rounding),
        "the optimizer is given whole parameters, so the replay is at fault": not pieces[0].form or not gap.size,
    }
    return next((each.doubt for each in pieces if each.doubt), "") or next(filter(reasons.get, reasons), "")


def _differs(name: str, step: int, piece: Stepped, gap: Gap) -> Finding:
    ratio, error = gap.actual / gap.size, gap.error / gap.size
    size = f"{ratio:.2g} times" if abs(ratio - 1) > 0.9 * error else f"{error:.0%} off"
    evidence = f"in step {step}, the update of {name} is about {size} that of the same optimizer in one process"
    if piece.form == "flat":
        cause = "The optimizer works by layer or by matrix, but is given flat shards, or a result that was clipped."
        return wrong(
            evidence, cause, "Use an optimizer that works by element, or DDP. With Muon, turn ZeRO's clip off."
        )
    cause = "The optimizer may take a norm of each rank's shard alone, or round otherwise in half precision."
    return note(evidence, cause, "Use one that is made for DTensors, unless that is meant.")


def _judge_clip(moment: Moment, rank: int) -> Finding | None:
    step = moment[rank]
    for turn, clip in enumerate(step.update.clips):
        teams = {name: step.layouts[name].team for name in step.layouts}
        peers = {each for name in clip.before for each in teams[name]}
        clips = {each: moment[each].update.clips[turn:][:1] for each in peers if each in moment}
        if (
            not peers
            or len(clips) < len(peers)
            or any([x.limit for x in own] != [clip.limit] for own in clips.values())
        ):
            continue
        before, after = (_whole_norm({r: own[0] for r, own in clips.items()}, teams, side) for side in (0, 1))
        if not before or not math.isfinite(before):
            continue
        where = f"in step {step.number}, the clip at {clip.line}"
        if before > clip.limit and clip.limit < _SMALLEST_LIMIT * clip.loss_scale:
            cause = "It comes before the scaler has unscaled them, so almost nothing of them is left."
            evidence = f"{where} was given gradients that were {clip.loss_scale:g} times too large"
            return wrong(evidence, cause, "Call scaler.unscale_(optimizer) before the clip.")
        if clip.is_whole and not math.isclose(after, expected := min(before, clip.limit), rel_tol=0.05):
            evidence = f"{where} left a norm of {after:.3g}, where one process would leave {expected:.3g}"
            cure = "Use FSDP's own clip_grad_norm_ method, or accelerator.clip_grad_norm_."
            return wrong(evidence, "It takes the norm of this rank's shards alone.", cure)
    return None


def _whole_norm(clips: dict[int, Clip], teams: dict[str, tuple[int, ...]], side: int) -> float:
    squares = ((rank, each) for rank, clip in clips.items() for each in (clip.before, clip.after)[side].items())
    return math.sqrt(sum(square for rank, (name, square) in squares if rank in teams.get(name, ())))
