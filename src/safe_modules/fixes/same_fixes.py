"""Warns where a fix that changes results is on in only some ranks. It never waits for another rank.

When it sets up training, a rank leaves in the group's store what it has off, and looks at what its two
neighbours have left. Of each pair of neighbours, the later one sees the other.
"""

from __future__ import annotations

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

from safe_modules._runtime import events, job
from safe_modules.engine.fix import Fix
from safe_modules.engine.registry import Registry
from safe_modules.fixes._shared import RANKS
from safe_modules.fixes.zero import ENGINE

_DDP = "torch.nn.parallel.distributed"

SAME_FIXES = FIX = Fix(
    id="all.same-fixes",
    kinds=(),
    added_in="0.2.0",
    symptom="A job's results are neither the patched nor the unpatched ones.",
    cause="Its ranks have different fixes on.",
    remedy="Name the fixes and the ranks.",
    relies_on=RANKS,
)


_without_a_store: weakref.WeakSet[Any] = weakref.WeakSet()


@FIX.wraps("accelerate.accelerator", "Accelerator.prepare")
@FIX.wraps(ENGINE, "DeepSpeedEngine.__init__")
def _training_is_set_up(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    _with_store(functools.partial(_compare_with_neighbours, have_met=False))
    return original(*args, **kwargs)


@FIX.wraps(_DDP, "_verify_param_shape_across_processes", "process_group")
def _verify_shapes(original: Callable[..., Any], /, process_group: Any, *args: Any, **kwargs: Any) -> Any:
    """DDP's first collective. After it, a neighbour that has left nothing has no fix on at all."""
    _with_store(_leave_entry)
    result = original(process_group, *args, **kwargs)
    _with_store(functools.partial(_compare_with_neighbours, have_met=process_group.size() == job.place().world_size))
    return result


@FIX.wraps("torch.optim.optimizer", "Optimizer.__init__")
def _optimizer_is_built(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Only for the report. A job may build one when its store is gone, or is kept busy by another thread."""
    if not events.is_being_traced():
        events.refresh_report(trains=True)
    return original(*args, **kwargs)


def _with_store(step: Callable[[Any], object]) -> None:
    events.refresh_report(trains=True)
    if job.has_own_group() and job.place().world_size > 1:
        from safe_modules._runtime.ranks import Ranks

        ranks = Ranks.of()
        try:
            if ranks.has_peers and ranks.group not in _without_a_store and ranks.store is not None:
                step(ranks)
        except sys.modules["torch.distributed"].DistError:  # Its host has exited, and torch logs each failed call.
            _without_a_store.add(ranks.group)


def _compare_with_neighbours(ranks: Any, have_met: bool) -> None:
    mine = _leave_entry(ranks)
    unseen = ranks.once("neighbours", lambda: {(ranks.rank + step) % ranks.size for step in (-1, 1)})
    for neighbour in sorted(unseen):
        if ranks.store.check([f"fixes/{neighbour}"]):
            restarts, *theirs = ranks.store.get(f"fixes/{neighbour}").decode().split()
            # The store outlives a restart, so before the ranks have met, the entry may be an earlier attempt's.
            if have_met or restarts == job.restart_count():
                unseen.remove(neighbour)
                _warn_if_different(mine, theirs, ranks.rank, neighbour)
        elif have_met:
            unseen.remove(neighbour)
            _warn_if_different(mine, [mine[0], *_changing_results()], ranks.rank, neighbour)


def _changing_results() -> list[str]:
    return [fix.id for fix in Registry.main.fixes if fix.changes_results]


def _leave_entry(ranks: Any) -> list[str]:
    off = {entry.id for entry in Registry.main.status() if entry.state in ("disabled", "incompatible")}
    entry = [Registry.main.version, *filter(off.__contains__, _changing_results())]
    if (left := ranks.once("fixes", list[str])) != entry:
        ranks.store.set(f"fixes/{ranks.rank}", " ".join([job.restart_count(), *entry]))
        left[:] = entry
    return entry


def _warn_if_different(mine: list[str], theirs: list[str], rank: int, neighbour: int) -> None:
    """Each is a release of ours, and then the ids that are off."""
    problems = [f"rank {neighbour} has safe_modules {theirs[0]}, and this one {mine[0]}"] * (mine[0] != theirs[0])
    for on, off, ids in ((rank, neighbour, {*theirs[1:]} - {*mine}), (neighbour, rank, {*mine[1:]} - {*theirs})):
        if in_use := sorted(fix_id for fix_id in ids if fix_id.partition(".")[0] in sys.modules):
            verb = "is" if len(in_use) == 1 else "are"
            problems.append(f"{', '.join(in_use)} {verb} on in rank {on} and off in rank {off}")
    if problems:
        events.Reporter().warn(
            f"{'; '.join(problems)}. Where such a fix acts, results are neither the patched nor the unpatched "
            "ones. Give every rank the same SAFE_MODULES_* variables and the same call of patch_all().",
            topic="ranks differ",
        )
