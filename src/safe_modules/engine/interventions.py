"""Counts the times that each fix changed what stock would have done."""

from __future__ import annotations

_counts: dict[str, int] = {}


def warn(message: str) -> None:
    """Log at the level that Python shows by default. Unlike `warnings.warn`, no filter can make this raise."""
    import logging  # A third of our import time, and a healthy run logs nothing.

    logging.getLogger("safe_modules").warning("safe_modules: %s", message)


def fire(fix_id: str, message: str) -> bool:
    """Count one intervention and log the first. Returns whether it was the first."""
    _counts[fix_id] = _counts.get(fix_id, 0) + 1
    if _counts[fix_id] > 1:
        return False
    warn(f"[{fix_id}] {message}")
    return True


# What `torch.compiler.assume_constant_result` sets. Dynamo then calls `fire` once, while it traces. Tracing into
# it would break the graph at the log call and recompile whenever the count changed.
fire._dynamo_marked_constant = True  # type: ignore[attr-defined]


def count(fix_id: str) -> int:
    return _counts.get(fix_id, 0)
