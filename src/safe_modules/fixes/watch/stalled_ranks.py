"""Ranks that wait for each other."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix, Names
from safe_modules.fixes._shared import UNTRACED

_LOADER = "torch.utils.data.dataloader"

STALLED = Fix(
    id="torch.stalled-ranks",
    kinds=("warns",),
    added_in="0.3.0",
    symptom="A job hangs until its time-out, whose error names the ranks that waited and not the one that caused it.",
    cause="A rank makes another collective than its peers, runs out of batches, has left, or is stuck in its own work.",
    remedy="Before the time-out, say where each rank is in the script, and whom they wait for.",
    links=(
        "https://github.com/pytorch/pytorch/issues/141069",
        "https://github.com/Lightning-AI/pytorch-lightning/issues/20404",
    ),
    shared_lines=(
        "Watchdog caught collective operation timeout",
        "Timed out waiting ...ms for",
        "Application timeout caused pair closure",
        "failed to pass monitoredBarrier",
    ),
    relies_on=(
        UNTRACED,
        Names(_LOADER, "_BaseDataLoaderIter", "_num_yielded"),
        Names("torch.distributed.distributed_c10d", "", "_new_process_group_helper"),
    ),
)


@STALLED.looks_at(_LOADER, "_BaseDataLoaderIter.__next__")
def _next_batch(original: Callable[..., Any], batches: Any, /, *args: Any, **kwargs: Any) -> Any:
    try:
        batch = original(batches, *args, **kwargs)
    except StopIteration:
        STALLED.attempt(_note, batches, has_ended=True)
        raise
    STALLED.attempt(_note, batches, has_ended=False)
    return batch


def _note(batches: Any, has_ended: bool) -> None:
    from safe_modules.fixes.watch._loaders import note_batch

    note_batch(batches, has_ended)
