"""Decides when a rank that waits asks the others where they are, and whether their answers are worth a warning."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch.distributed as dist

from safe_modules._probes.deadlock import Collective, Wait, awaited_ranks, find_deadlock
from safe_modules._probes.models import collective_count
from safe_modules._probes.waits import WaitProbe, stack_of
from safe_modules._runtime import job
from safe_modules.engine.fix import Fix
from safe_modules.fixes.watch import _loaders, _order, _progress, _samples
from safe_modules.fixes.watch._findings import announce
from safe_modules.fixes.watch._roll_call import RollCall
from safe_modules.fixes.watch._stall_message import Whereabouts, describe

_LONG_SECONDS = 10
_SHARE_IF_LONG, _SHARE_IF_LATE = 0.4, 0.8
"""Of the time-out."""


def tick_for(timeout: float) -> float:
    """The seconds between two looks: one, unless the time-out is so short that the warning would come too late."""
    return min(max(timeout / 120, 0.1), 1)


class _Stage(NamedTuple):
    """What a wait has become. Each is worth one call."""

    is_long: bool = False
    is_steady: bool = False
    is_late: bool = False


class LoneStalls:
    """With no store, a rank can only say where it is itself, shortly before the time-out."""

    def __init__(self, watcher: Fix, probe: WaitProbe) -> None:
        self._watcher, self._probe = watcher, probe
        self._progress: object = None
        self._answered = _Stage()
        self._ask_again_at = float("inf")

    def tick(self) -> None:
        if self._stage().is_late and not self._answered.is_late and (rank := job.place().rank or 0) < job.FEW_RANKS:
            own = self._whereabouts(lead=0)
            if not own["is_in_a_debugger"] and not _may_be_computing(self._probe.wait):
                announce(
                    self._watcher, describe({rank: _decoded(own)}, None, None, None, own["seconds"], own["timeout"])
                )

    def look(self) -> None:
        progress, self._progress = self._progress, (_progress.backwards, _progress.latest.count)
        if progress != self._progress:
            self._probe.note_progress()
        else:
            self._probe.look(_progress.training_thread())
        if not self._probe.seconds:
            self._answered, self._ask_again_at = _Stage(), float("inf")

    def _stage(self, lead: float = 0) -> _Stage:
        probe = self._probe
        if not probe.wait.collectives:
            return _Stage()
        long = min(_LONG_SECONDS, _SHARE_IF_LONG * probe.timeout) - lead
        is_steady = probe.wait.is_blocked and probe.seconds_in_place >= long
        # A wait is noticed up to two ticks after it began, and the answers take another.
        late = _SHARE_IF_LATE * probe.timeout - 3 * tick_for(probe.timeout) - lead
        return _Stage(probe.seconds >= long, is_steady, probe.seconds >= late)

    def _whereabouts(self, lead: float) -> dict[str, Any]:
        self._answered = stage = self._stage(lead)
        probe = self._probe
        stack = probe.stack if probe.stack.frames else stack_of(_progress.training_thread())
        return {
            **_common_facts(is_inside_a_step=stack.phase in ("forward", "backward")),
            "line": " > ".join(filter(None, [stack.users_line, stack.library_line])),
            "phase": stack.phase,
            "is_in_a_debugger": stack.is_in_a_debugger,
            "collectives": [(each.group, _packed(each.members), *each[2:]) for each in probe.wait.collectives],
            "reached": probe.wait.reached,
            "stage": stage,
            "seconds": probe.seconds,
            "timeout": min(probe.timeout, sys.float_info.max),
        }


class Stalls(LoneStalls):
    def __init__(self, watcher: Fix, probe: WaitProbe, calls: RollCall) -> None:
        super().__init__(watcher, probe)
        self._calls, self._last_to_leave = calls, None
        # Ranks that began to wait at the same moment notice it up to two ticks apart.
        calls.answerers |= {"whereabouts": lambda _: self._whereabouts(lead=2 * calls.tick), "order": _order.history}

    def tick(self) -> None:
        stage = self._stage()
        if stage.is_long and (last := self._calls.board.read("last to leave")) != self._last_to_leave:
            self._last_to_leave, self._answered = last, _Stage()
        is_new = any(now and not before for now, before in zip(stage, self._answered, strict=True))
        if is_new or self._probe.seconds >= self._ask_again_at:
            departed = self._calls.board.read_all("departures")
            if (answers := self._calls.ask("whereabouts", gone=departed)) is not None:
                is_complete = len(departed | answers) == self._calls.size
                self._ask_again_at = float("inf") if is_complete else 2 * self._probe.seconds
                self._judge(departed | answers)

    def _judge(self, answers: dict[int, dict[str, Any]]) -> None:
        # debugpy halts all threads of the rank that it stops, which then cannot answer.
        may_be_halted = "pydevd" in sys.modules and len(answers) < self._calls.size
        if may_be_halted or any(each.get("is_in_a_debugger") for each in answers.values()):
            return
        everyone = {rank: _decoded(each) for rank, each in answers.items()}
        stages = {rank: _Stage(*each.get("stage", ())) for rank, each in answers.items()}
        lasting = {
            rank: each.wait._replace(is_blocked=stages[rank].is_steady)
            for rank, each in everyone.items()
            if stages[rank].is_long or each.wait.has_left
        }
        deadlock = find_deadlock(lasting)
        someone_is_behind = bool(awaited_ranks({rank: each.wait for rank, each in everyone.items()}))
        late = [
            answers[rank]
            for rank, stage in stages.items()
            if stage.is_late and (someone_is_behind or not _may_be_computing(everyone[rank].wait))
        ]
        places = sorted({each.line for each in everyone.values() if each.wait.collectives})
        # Ranks that ran different modules are at fault, even if their wait cannot be proved endless.
        is_long = deadlock or any(each.is_long for each in stages.values())
        modules = self._different_modules(answers, is_said_anyway=bool(deadlock or late)) if is_long else None
        key = f"said/stall/{_samples.digest_of(places)}"
        if (deadlock or late or modules) and self._calls.board.claim(f"{key}/{bool(deadlock)}"):
            if not deadlock and self._calls.board.read(f"{key}/True"):
                return
            longest = max(late or answers.values(), key=lambda each: each.get("seconds", 0))
            cause = modules or _loaders.find_uneven(_each(answers, "passes"))
            times = longest["seconds"], longest["timeout"]
            self._calls.say(self._watcher, describe(everyone, self._calls.size, deadlock, cause, *times))

    def _different_modules(self, answers: dict[int, dict[str, Any]], is_said_anyway: bool) -> str | None:
        sides: dict[str, dict[tuple[int, int], list[int]]] = {}
        for rank, positions in sorted(_each(answers, "order").items()):
            for series, (position, digest) in positions.items():
                sides.setdefault(series, {}).setdefault((position, digest), []).append(rank)
        differing = (
            each for each, own in sides.items() if len(own) > 1 and (is_said_anyway or _order.is_binding(each))
        )
        series = min(differing, key=_order.is_binding, default=None)  # The fuller order shows it sooner.
        if series is None:
            return None
        side_of = {side[0]: side for side in sorted(sides[series].values(), key=len, reverse=True)[:2]}
        histories = self._calls.ask("order", series, among=list(side_of)) or {}
        if len(histories) < 2 or not all(histories.values()):
            return None
        ran = _order.first_difference(histories)
        return f"The ranks ran different modules: {_order.describe(ran, side_of.get)}. {_order.CURE}" if ran else None

    def leave(self, departure: dict[str, Any]) -> None:
        self._calls.board.append("departures", departure)
        self._calls.board.post("last to leave", self._calls.board.rank)

    def explain_a_lost_peer(self, own: dict[str, Any]) -> None:
        """gloo raises as soon as a peer has gone. One that failed has an error of its own to show."""
        departed = self._calls.board.read_all("departures")
        have_left_cleanly = departed and not any(each["has_failed"] for each in departed.values())
        if have_left_cleanly and self._calls.board.claim("said/lost peer"):
            answers = departed | {self._calls.board.rank: own}
            cause = _loaders.find_uneven(_each(answers, "passes"))
            everyone = {rank: _decoded(each) for rank, each in answers.items()}
            self._calls.say(self._watcher, describe(everyone, None, None, cause, 0, 0))


def _may_be_computing(wait: Wait) -> bool:
    """With no Flight Recorder, a loop that mostly waits for the device looks like one wait, as with a CUDA graph."""
    return all(each.name == "wait" and each.number is not None for each in wait.collectives)


def departure(how: str, line: str, has_failed: bool) -> dict[str, Any]:
    """On a device, a rank may leave before the collectives that it has begun are over."""
    counts = ((name, collective_count(group)) for group, name in dist.distributed_c10d._world.pg_names.items())
    reached = {name: count for name, count in counts if count is not None}
    return {**_common_facts(False), "departure": how, "line": line, "has_failed": has_failed, "reached": reached}


def _common_facts(is_inside_a_step: bool) -> dict[str, Any]:
    steps, step = _progress.latest, _progress.current_step()
    is_inside_a_step |= steps.has_gradients and not steps.have_stopped()
    when = f"in step {step}" if is_inside_a_step else f"after step {step - 1}" if step > 1 else "before the first step"
    return {"when": when, "passes": _loaders.passes(), "order": _order.positions()}


def _each(answers: dict[int, dict[str, Any]], key: str) -> dict[int, Any]:
    return {rank: each[key] for rank, each in answers.items()}


def _packed(members: Sequence[int]) -> Any:
    return {"range": [members.start, members.stop, members.step]} if isinstance(members, range) else members


def _decoded(answer: dict[str, Any]) -> Whereabouts:
    collectives = tuple(
        Collective(group, range(*members["range"]) if isinstance(members, dict) else tuple(members), *rest)
        for group, members, *rest in answer.get("collectives", ())
    )
    wait = Wait(collectives, answer["reached"], has_left="departure" in answer)
    return Whereabouts(wait, answer["line"], answer.get("departure") or answer["phase"], answer["when"])
