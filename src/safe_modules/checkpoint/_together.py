"""Turns one rank's error into every rank's, so that none goes on alone or waits for ever."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch.distributed as dist


@contextlib.contextmanager
def failing_together(group: dist.ProcessGroup | None) -> Iterator[None]:
    """If the block raises on any rank of `group`, it raises on all of them. Leaving the block is a collective."""
    if not dist.is_initialized():
        yield
        return
    error = None
    try:
        yield
    except Exception as caught:
        error = caught
    reports: list[tuple[type[Exception], str] | None] = [None] * dist.get_world_size(group)
    dist.all_gather_object(reports, None if error is None else (_portable_type(error), str(error)), group=group)
    failures = {rank: report for rank, report in enumerate(reports) if report is not None}
    if not failures:
        return
    if error is not None and len(set(reports)) == 1:
        raise error
    first_rank_by_message = {message: rank for rank, (_, message) in reversed(failures.items())}
    lines = [
        f"on rank {rank}: {message}" for message, rank in sorted(first_rank_by_message.items(), key=lambda x: x[1])
    ]
    raise failures[min(failures)][0]("\n".join(lines[:8])) from error


def _portable_type(error: Exception) -> type[Exception]:
    kinds = (FileNotFoundError, OSError, ValueError)
    return next((kind for kind in kinds if isinstance(error, kind)), RuntimeError)
