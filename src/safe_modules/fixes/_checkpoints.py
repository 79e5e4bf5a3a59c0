"""What the fixes of saving share."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from safe_modules.engine.fix import Fix


def warner(fix: Fix) -> Callable[[str], None]:
    """Each warning about a checkpoint matters to the run, so all are logged."""
    return functools.partial(fix.warn, every_time=True)


def leave_to_stock(fix: Fix, what: str) -> None:
    fix.tell(f"{what} is left to stock, so it is neither crash-safe nor checksummed")


def writes_in_background(model: Any) -> bool:
    """Whether this is a DeepSpeed engine whose files may still be growing when its save returns."""
    writer = vars(model).get("checkpoint_engine")
    is_deepspeeds = any(kind.__module__.startswith("deepspeed.") for kind in type(writer).__mro__)
    return is_deepspeeds and type(writer).__name__ != "TorchCheckpointEngine"


def taking_part(fix: Fix, ranks: Any, together: bool) -> Any:
    """All of `ranks` for a call that they make together, and otherwise this one alone."""
    return ranks if together and ranks.all_have(fix.id) else ranks.alone()
