"""Is each parameter's gradient that of the same model, unwrapped, in one process?"""

from __future__ import annotations

import collections
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass, field

from safe_modules._check.judges import (
    Finding,
    count,
    gravest,
    not_checked,
    note,
    scale,
    second_models,
    some,
    updates,
    verified,
    wrong,
)
from safe_modules._check.judges.comparison import Moment, moments, number
from safe_modules._check.records import NOTHING, Ranks, Share, Sketch
from safe_modules._check.replay.plan import Outcome, Planned, Replay
from safe_modules._check.trace import Run

_TOLERANCE, _LOW_PRECISION_TOLERANCE = 0.01, 0.1
_NOISE_MARGIN = 8
"""Right gradients in bfloat16 were within 1.1 times the replay's own noise, and wrong ones beyond 16 times."""

_TOO_NOISY = 0.6
_FLOOR = 1e-3
"""Of a typical gradient. A bias before a norm has a true gradient of zero, and its rounding is no error."""

_REDRAWN = (
    "Checkpointed layers are recomputed with other dropout than their forward had.",
    "Checkpoint with preserve_rng_state=True.",
)


@dataclass
class _Expected:
    precise: Sketch
    as_computed: Sketch
    size: float
    """The mean of the ranks' norms, which cannot cancel."""

    is_low_precision: bool

    @property
    def noise(self) -> float:
        return math.dist(self.precise, self.as_computed)


@dataclass
class _Tally:
    right: dict[str, float] = field(default_factory=dict)
    off: dict[str, tuple[float, int, float]] = field(default_factory=dict)
    """The error, the step, and the factor by which it is too large."""

    left_out: dict[str, str] = field(default_factory=dict)
    reduced_by_hand: set[str] = field(default_factory=set)
    steps: set[int] = field(default_factory=set)
    scales: list[Finding | None] = field(default_factory=list)


def judge(run: Run, replay: Replay) -> Finding:
    if trouble := run.trouble("steps", "calls"):
        return not_checked(trouble)
    for trace in run.trainers:
        if not trace.backwards:
            return not_checked(f"rank {trace.rank} makes its gradients with no backward(), as by autograd.grad")
        if all(each.loss is not None and math.isnan(each.loss) for each in trace.backwards):
            return not_checked(f"on rank {trace.rank}, the loss at {trace.backwards[0].line} is NaN in every step")
    judged = _Judge(run, replay)
    for moment in moments(run):
        if all(step.update.gradients is not None and step.backwards.stop for step in moment.values()):
            judged.add(moment)
    own, (second, calls) = _conclude(run, judged.tally), second_models.judge(replay)
    if own.verdict == "verified" and calls:
        own = verified(f"{own.detail}; and the output of {count(calls, 'call')} of an untrained model")
    sizes = [*judged.tally.scales, scale.judge_sum_of_means(run)]
    return gravest([scale.judge_clipping(run), own, second, *sizes, _judge_draws(run)])


def _judge_draws(run: Run) -> Finding | None:
    """The replay draws anew too, if the model's own code says so."""
    for trace in run.trainers:
        if any(each.random_state for each in trace.calls) and (
            step := next((x for x in trace.backwards if x.draws), None)
        ):
            return note(f"the backward pass at {step.line} draws random numbers", *_REDRAWN)
    return None


def _conclude(run: Run, tally: _Tally) -> Finding:
    if tally.off:
        names = sorted(tally.off, key=lambda name: -tally.off[name][0])
        error, step, factor = tally.off[names[0]]
        size = f"about {factor:.2g} times" if abs(factor - 1) > 0.9 * error and factor > 0 else f"about {error:.0%} off"
        evidence = f"in step {step}, the gradient of {names[0]} is {size} that of one process"
        evidence += f"; {len(names) - 1} more of {len(tally.off | tally.right)} differ too" * (len(names) > 1)
        if names[0] in tally.reduced_by_hand:
            cause = "The script adds up the ranks' gradients for some parameters, and averages them for others."
            return wrong(evidence, cause, "Divide them all by the number of ranks.")
        if _judge_draws(run):
            return wrong(evidence, *_REDRAWN)
        if not any(trace.layouts[names[0]].library for trace in run.trainers if names[0] in trace.layouts):
            if any(run.stages().values()):
                cause = "The pipeline's schedule does not give all of a step's micro-batches the same weight."
                return wrong(evidence, cause, "Make one call of the schedule in each step, or scale the loss yourself.")
            cause = "It is in no sharded unit or parallel layer, so nothing combines the ranks' gradients rightly."
            return wrong(evidence, cause, "Shard the whole model, root last, or all-reduce these gradients.")
        cause = "The parallel library combines the ranks' gradients wrongly for this model or this loop."
        return wrong(evidence, cause, "Look for layers that some ranks or micro-batches skip, and report it upstream.")
    left_out = {name: reason for name, reason in tally.left_out.items() if name not in tally.right}
    reason = collections.Counter(left_out.values()).most_common(1)[0][0] if left_out else ""
    if len(tally.right) <= len(left_out):
        return not_checked(run.trouble("replay") or reason or "no step of an optimizer followed a call of a model")
    extent = f"{count(len(tally.right), 'parameter')} within {max(tally.right.values()):.0e} of one process"
    extent += f", up to one factor, in {count(len(tally.steps), 'step')}"
    return verified(extent + (f"; not {some(left_out)}: {reason}" if left_out else ""))


class _Judge:
    def __init__(self, run: Run, replay: Replay) -> None:
        self._run, self._plan, self._outcomes, self._stages = run, replay.calls, replay.outcomes, run.stages()
        self._is_not_given_the_gradient = updates.is_not_given_the_gradient(replay)
        self._traces = {trace.rank: trace for trace in run.trainers}
        self._problems = {
            key: _problem(each, replay.outcomes[each.task]) if each.task in replay.outcomes else replay.why_not
            for key, each in replay.calls.items()
        }
        self.tally = _Tally()

    def add(self, moment: Moment) -> None:
        wholes = {
            (name, share.team) for step in moment.values() for name, share in (step.update.gradients or {}).items()
        }
        expected: dict[tuple[str, Ranks], _Expected] = {}
        for name, team in sorted(wholes):
            if isinstance(found := self._expect(moment, name, team), str):
                self.tally.left_out[name] = found
            else:
                expected[name, team] = found
        if not any(each.size for each in expected.values()):
            self.tally.left_out |= {name: "every gradient is zero in one process" for name, _ in expected}
            return
        # The script may clip or reduce the gradients itself, so either view of them may be the one that matches.
        at_step = {rank: step.update.gradients or {} for rank, step in moment.items()}
        settled = {
            rank: self._traces[rank].backwards[step.backwards.stop - 1].gradients for rank, step in moment.items()
        }
        views = [_errors(expected, at_step), _errors(expected, {rank: each or {} for rank, each in settled.items()})]
        self.tally.steps.add(number(moment))
        is_all_right = True
        for key, wanted in expected.items():
            is_all_right &= self._add_parameter(moment, key, wanted, [view[key] for _, view in views if key in view])
        if is_all_right:
            factors = [factor for factor, _ in views]
            self.tally.scales.append(scale.judge_loss(self._run, moment, self._plan, self._outcomes, *factors))

    def _add_parameter(
        self, moment: Moment, key: tuple[str, Ranks], wanted: _Expected, views: list[tuple[float, float, float]]
    ) -> bool:
        name, team = key
        if not views:
            self.tally.left_out[name] = "the gradient is not finite, as when a loss scaler overflows"
            return False
        error, tolerance, factor = min(views)
        if tolerance > _TOO_NOISY:
            self.tally.left_out[name] = "its gradient is mostly rounding"
        elif error <= tolerance:
            self.tally.right[name] = max(error, self.tally.right.get(name, 0.0))
        elif self._is_summed_by_hand(moment, name, team, factor):
            self.tally.reduced_by_hand.add(name)
            self.tally.off.setdefault(name, (error, number(moment), factor))
        elif doubt := self._doubt(moment, name, team):
            self.tally.left_out[name] = doubt
        else:
            self.tally.off.setdefault(name, (error, number(moment), factor))
        return error <= tolerance

    def _backwards(self, moment: Moment, name: str, rank: int) -> range:
        """A rank whose shard is empty cannot see the gradient being cleared."""
        step = moment[rank]
        team = [each for each in step.layouts[name].team if each in moment] if name in step.layouts else []
        since = [moment[each].update.usage.since.get(name, step.backwards.start) for each in team]
        return range(max(since, default=step.backwards.start), step.backwards.stop)

    def _peers(self, moment: Moment, name: str, team: Ranks) -> Ranks:
        """A parameter that no library has goes with the rest of its model."""
        layouts = moment[team[0]].layouts
        same_stage = tuple(rank for rank in moment if self._stages[rank] == self._stages[team[0]])
        return layouts[name].peers or max((each.peers for each in layouts.values()), key=len) or same_stage

    def _is_summed_by_hand(self, moment: Moment, name: str, team: Ranks, factor: float) -> bool:
        """In a model that is one on all ranks with no library's help, it alone is the sum, or it alone the mean."""
        steps = [moment[rank] for rank in self._peers(moment, name, team)]
        if len(steps) < 2 or any(layout.library for layout in steps[0].layouts.values()):
            return False
        is_a_multiple = any(math.isclose(factor, each, rel_tol=0.02) for each in (len(steps), 1 / len(steps)))
        is_one_model = all(
            (each.update.weights, each.update.gradient) == (steps[0].update.weights, steps[0].update.gradient)
            for each in steps
        )
        has_own_batches = len({each.calls[0].inputs for each in steps if each.calls}) == len(steps)
        return is_a_multiple and math.prod(steps[0].layouts[name].shape) > 1 and is_one_model and has_own_batches

    def _expect(self, moment: Moment, name: str, team: Ranks) -> _Expected | str:
        """Or else why there is nothing to expect."""
        if not set(team) <= moment.keys() or not set(peers := self._peers(moment, name, team)) <= moment.keys():
            return "some ranks that share it took no such step"
        parts: list[list[Sketch]] = []
        is_low_precision = False
        for rank in peers:
            if name in moment[rank].update.usage.reused:
                return "the gradients are not cleared between steps"
            for index in self._backwards(moment, name, rank):
                backward = self._traces[rank].backwards[index]
                if backward.gradients is None:
                    return self._run.trouble("replay") or "the step was not recorded"
                if doubt := backward.doubts.get(name) or backward.doubts.get(None):
                    return doubt
                is_low_precision |= bool(backward.low_precision)
                for call in backward.output_gradients:
                    planned = self._plan[rank, call]
                    if name not in planned.recording.weights:
                        continue
                    if problem := self._problems[rank, call]:
                        return problem
                    is_low_precision |= planned.task.rounds_products
                    passes, position = self._outcomes[planned.task].passes, planned.backwards.index(index)
                    if name in passes[0].gradients[position]:
                        parts.append([each.gradients[position].get(name, ()) for each in (passes[0], passes[-1])])
        precise, as_computed = (_total((part[side] for part in parts), 1 / len(peers)) for side in (0, 1))
        size = sum(math.hypot(*part[0]) for part in parts) / len(peers)
        if not math.isfinite(size + sum(as_computed)):
            return "the gradient is not finite in one process either"
        return _Expected(precise, as_computed, size, is_low_precision)

    def _doubt(self, moment: Moment, name: str, team: Ranks) -> str:
        """Why a gradient that differs may yet be what the script means."""
        layouts, peers = moment[team[0]].layouts, self._peers(moment, name, team)
        if not layouts[name].library:
            recordings = filter(None, (call.recording for call in self._traces[team[0]].calls))
            its_model = (each.weights.values() for each in recordings if name in each.weights)
            if len(peers) > 1 and not any(each.layout.library for weights in its_model for each in weights):
                return "no library combines the ranks' gradients, and they are not the mean"
            first_steps = [self._traces[rank].steps[0] for rank in peers]
            if len({step.update.weights.get(name) for step in first_steps}) > 1:
                return "each rank has weights of its own"
        if self._is_not_given_the_gradient:
            return "the library gives the optimizer part of its update in place of the gradient"
        if "local SGD" in self._run.facts:
            return "the ranks train apart, as in local SGD"
        for rank in peers:
            step, trace = moment[rank], self._traces[rank]
            if name in step.update.usage.edited:
                return "the script changes the gradient itself"
            backwards = [trace.backwards[index] for index in self._backwards(moment, name, rank)]
            if any(each.has_own_backward for each in backwards):
                return "it differs, but the model has a backward function of its own"
            calls = [self._plan[rank, call] for backward in backwards for call in backward.output_gradients]
            calls = [each for each in calls if name in each.recording.weights]
            if calls and calls[-1].call.unsynced:
                return "DDP is kept from averaging the gradients"
            for planned in calls:
                if doubt := planned.recording.doubts.get(name):
                    return doubt
                if self._outcomes[planned.task].lacks_float32:
                    return "it differs, but the model does not run in float32, which would tell that from rounding"
                if self._outcomes[planned.task].asks_for_ranks:
                    return "the model's own code acts on the process group"
            if not calls and not any(name in call.recording.weights for call in trace.calls if call.recording):
                return "its model's calls were not seen"
        return ""


FORWARD_DIFFERS = "the model's output is"


def _problem(planned: Planned, outcome: Outcome) -> str:
    """A wrong forward pass looks like one that cannot be replayed."""
    if outcome.error:
        return f"the model does not run in one process: {outcome.error}"
    if planned.call.random_state not in [each.random_state for each in outcome.passes]:
        return "the model draws other random numbers in one process, as dropout on split activations does"
    for position, (shape, actual) in planned.recording.outputs.items():
        replayed = [each.outputs.get(position, (None, ())) for each in outcome.passes]
        if any(each != shape for each, _ in replayed):
            return "the model's output has another shape in one process"
        precise, as_computed = replayed[0][1], replayed[-1][1]
        error, size = min(math.dist(actual, precise), math.dist(actual, as_computed)), math.hypot(*precise)
        floor = 0.02 if len(replayed) > 1 else 1e-3
        if error > max(floor * size, _NOISE_MARGIN * math.dist(precise, as_computed)):
            return f"{FORWARD_DIFFERS} about {error / (size or error):.1%} off that of one process"
    return ""


def _errors(
    expected: dict[tuple[str, Ranks], _Expected], shares: dict[int, dict[str, Share]]
) -> tuple[float | None, dict[tuple[str, Ranks], tuple[float, float, float]]]:
    """One factor that fits most parameters, and for each of them the error, its bound, and its own factor."""
    actual = {}
    for name, team in expected:
        if parts := [share.sketch for rank in team if (share := shares[rank].get(name)) and share.team == team]:
            actual[name, team] = _total(parts)
    if not actual or not all(math.isfinite(sum(each)) for each in actual.values()):
        return None, {}
    typical = statistics.median([expected[key].size for key in actual if expected[key].size] or [0])
    fits = {
        key: _fit(each, expected[key].precise) for key, each in actual.items() if expected[key].size > 0.1 * typical
    }
    if not fits or (factor := statistics.median_low([fit for fit in fits.values() if fit > 0] or [0])) <= 0:
        return None, {}
    if sum(abs(fit - 1) < 0.02 for fit in fits.values()) >= sum(abs(fit / factor - 1) < 0.02 for fit in fits.values()):
        factor = statistics.median_low([fit for fit in fits.values() if abs(fit - 1) < 0.02])
    usual_noise = statistics.median(expected[key].noise / expected[key].size for key in fits)
    found = {}
    for key, each in actual.items():
        wanted, fitted = expected[key], _total([each], 1 / factor)
        size = max(wanted.size, _FLOOR * typical * (100 if wanted.is_low_precision else 1))
        error = min(math.dist(fitted, wanted.precise), math.dist(fitted, wanted.as_computed)) / size
        flat = _LOW_PRECISION_TOLERANCE if wanted.is_low_precision else _TOLERANCE
        tolerance = max(flat, _NOISE_MARGIN * max(wanted.noise / size, usual_noise))
        found[key] = error, tolerance, _fit(fitted, wanted.precise)
    return factor, found


def _fit(actual: Sketch, wanted: Sketch) -> float:
    return math.fsum(a * w for a, w in zip(actual, wanted, strict=True)) / (math.hypot(*wanted) ** 2 or 1)


def _total(sketches: Iterable[Sketch], factor: float = 1) -> Sketch:
    return tuple(factor * sum(values) for values in zip(NOTHING, *filter(None, sketches), strict=True))
