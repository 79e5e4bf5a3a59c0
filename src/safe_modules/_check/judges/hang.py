"""Do the ranks wait for each other in different collectives?"""

from __future__ import annotations

from safe_modules._check.judges import Finding, count, not_checked, verified, wrong
from safe_modules._check.trace import Run, Trace
from safe_modules._probes.deadlock import PEER_HAS_GONE, Wait, find_deadlock
from safe_modules._runtime.events import spell_ranks

_MISMATCH_SECONDS, _CYCLE_SECONDS = 2, 10
_CURE = "Make each collective on every rank, in the same order."
_UNEVEN_CURE = "Give all ranks the same number of batches, or use DDP's join(), and make each collective on all."


def is_deadlocked(ranks: list[Trace], now: float) -> bool:
    """Ranks that all wait in one collective are only slow, and so are those that wait for a busy one."""
    live = [trace for trace in ranks if not trace.has_ended]
    if not live or len(ranks) < live[0].hello.world_size or not all(trace.waiting.collectives for trace in live):
        return False
    ended = {trace.rank: Wait(has_left=True) for trace in ranks if trace.has_ended}
    deadlock = find_deadlock({trace.rank: trace.waiting.wait for trace in live} | ended)
    seconds = now - max(trace.waiting_since for trace in live)
    return deadlock is not None and seconds > (_MISMATCH_SECONDS if deadlock.is_a_mismatch else _CYCLE_SECONDS)


def was_left_waiting(run: Run) -> bool:
    """gloo raises once the peer's process has gone, where NCCL would wait."""
    failures = [trace.failure for trace in run.ranks if trace.failure]
    has_finisher = any(trace.has_ended and trace.steps and not trace.failure for trace in run.ranks)
    lost_a_peer = bool(failures) and all(PEER_HAS_GONE.search(failure.traceback) for failure in failures)
    return has_finisher and lost_a_peer and len({len(trace.calls) for trace in run.ranks}) > 1


def whereabouts(ranks: list[Trace]) -> str:
    places: dict[str, list[int]] = {}
    for trace in ranks:
        if trace.failure:
            place = f"waited at {trace.failure.line}"
        elif trace.waiting.collectives:
            place = f"in {trace.waiting.collectives[0].name} at {trace.waiting.line or 'a line of a library'}"
        else:
            place = "finished" if trace.has_ended else "in no collective"
        places.setdefault(f"{place}, after {count(trace.step_count, 'step')}", []).append(trace.rank)
    return "; ".join(f"{spell_ranks(ranks)} {place}" for place, ranks in places.items())


def judge(run: Run) -> Finding:
    if run.is_deadlocked or was_left_waiting(run):
        if len({len(trace.calls) for trace in run.ranks}) > 1:
            cause = "One rank has run out of batches before another, or has stopped for a collective of its own."
            return wrong(whereabouts(run.ranks), cause, _UNEVEN_CURE)
        cause = "A collective is made on some ranks only, as under `if rank == 0` or in a layer that they skip."
        return wrong(whereabouts(run.ranks), cause, _CURE)
    if len(run.ranks) < 2:
        return not_checked("there is one rank")
    if trouble := run.trouble("collectives"):
        return not_checked(trouble)
    extent = "to the job's end" if run.ran_to_its_end else "and later ones were not run"
    return verified(f"all {len(run.ranks)} ranks came through {count(run.step_count, 'step')}, {extent}")
