"""The repros of the faults of saving. This file stops a job in the middle of a save."""

from __future__ import annotations

import os
import signal
from collections.abc import Callable
from typing import Any

from safe_modules.fixes._repro.ranks import on_ranks
from safe_modules.testing import RankFailure


def die(*_: object) -> None:
    os.kill(os.getpid(), signal.SIGKILL)


class Fatal:
    """Saved state whose pickling ends the process: a kill at a known point of a save."""

    def __reduce__(self) -> Any:
        die()


def run_until_killed(job: Callable[..., object], world_size: int, device: str, *args: Any) -> None:
    try:
        on_ranks(job, world_size, device, *args)
    except RankFailure as failure:
        if f"died with exit code -{signal.SIGKILL:d}" not in failure.errors.values():
            raise
    else:
        raise RuntimeError("the job was meant to be killed, and was not")
