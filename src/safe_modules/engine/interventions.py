"""Counts the times that each fix changed what stock would have done."""

from __future__ import annotations

_counts: dict[str, int] = {}
_logged: set[str] = set()


def warn(message: str) -> None:
    """Log at the level that Python shows by default. Unlike `warnings.warn`, no filter can make this raise."""
    import logging  # A third of our import time, and a healthy run logs nothing.

    logging.getLogger("safe_modules").warning("safe_modules: %s", message)


def tally(fix_id: str, interventions: int) -> None:
    _counts[fix_id] = _counts.get(fix_id, 0) + interventions


def log_first(fix_id: str, message: str) -> None:
    if fix_id not in _logged:
        _logged.add(fix_id)
        warn(f"[{fix_id}] {message}")


def fire(fix_id: str, message: str) -> None:
    """Count one intervention, and log it if it is the first."""
    tally(fix_id, 1)
    log_first(fix_id, message)


# What `torch.compiler.assume_constant_result` sets. Dynamo then calls `fire` once, while it traces. Tracing into
# it would break the graph at the log call and recompile whenever the count changed.
fire._dynamo_marked_constant = True  # type: ignore[attr-defined]


def count(fix_id: str) -> int:
    return _counts.get(fix_id, 0)
