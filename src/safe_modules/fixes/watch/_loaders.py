"""How many batches each pass over a training loader gave, to tell when a rank has run out before the others."""

from __future__ import annotations

from typing import Any

from safe_modules._runtime.events import spell_ranks
from safe_modules._runtime.state import Slot
from safe_modules.fixes.watch import _progress

_KEPT = 4

_beginnings: Slot[int] = Slot("passes")
_passes: dict[str, tuple[int, bool]] = {}
"""By the count of backward passes as it began: its batches so far, and whether it has ended."""


def note_batch(batches: Any, has_ended: bool) -> None:
    count = getattr(batches, "_num_yielded", 0)
    if count == 1 and not has_ended:
        _beginnings.set(batches, _progress.backwards)
    elif (beginning := _beginnings.get(batches)) is not None and beginning < _progress.backwards:
        _passes[str(beginning)] = count, has_ended
        if len(_passes) > _KEPT:  # The first is kept, since after uneven passes the ranks' counts no longer match.
            del _passes[list(_passes)[1]]


def passes() -> dict[str, tuple[int, bool]]:
    return _passes.copy()


def find_uneven(by_rank: dict[int, dict[str, tuple[int, bool]]]) -> str | None:
    for key in sorted({key for each in by_rank.values() for key in each}, key=int):
        own = {rank: each[key] for rank, each in by_rank.items() if key in each}
        fewest = min((count for count, has_ended in own.values() if has_ended), default=None)
        if fewest is not None and (longer := [rank for rank, (count, _) in own.items() if count > fewest]):
            short = spell_ranks(rank for rank, (count, has_ended) in own.items() if has_ended and count == fewest)
            return (
                f"The data is uneven: {short} ran out of batches after {fewest}, and {spell_ranks(longer)} had more. "
                "Give all ranks the same number of batches, or use DDP's join()."
            )
    return None
