"""What the fixes of saving share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import safe_modules
from safe_modules.engine import interventions
from safe_modules.fixes._ranks import announce


def active_fixes() -> list[str]:
    return [entry.id for entry in safe_modules.status() if entry.state == "active"]


def warner(fix_id: str) -> Callable[[str], None]:
    """Each of these matters to the run, so unlike `fire` it logs every time."""

    def warn(message: str) -> None:
        interventions.tally(fix_id, 1)
        interventions.warn(f"[{fix_id}] {message}")

    return warn


@functools.cache
def leave_to_stock(fix_id: str, what: str) -> None:
    interventions.warn(f"[{fix_id}] {what} is left to stock, so it is neither crash-safe nor checksummed")


def writes_in_background(model: Any) -> bool:
    """Whether this is a DeepSpeed engine whose files may still be growing when its save returns."""
    writer = vars(model).get("checkpoint_engine")
    return writer is not None and type(writer).__name__ != "TorchCheckpointEngine"


def announce_early(fix_id: str, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
    """Wraps a constructor. Ranks may reach their first save minutes apart, and must not then doubt each other."""
    from safe_modules._data.first_rank import has_peers

    original(*args, **kwargs)
    if has_peers():
        announce(fix_id)


def all_ranks(fix_id: str, together: bool) -> Any:
    from safe_modules._saves.ranks import Ranks

    ranks = Ranks(together)
    if ranks.together:
        announce(fix_id)()
    return ranks
