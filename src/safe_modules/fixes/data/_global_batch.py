"""How many examples one of Trainer's steps takes, now and in the run that wrote a checkpoint."""

from __future__ import annotations

import math
from pathlib import Path
from typing import Any

from transformers.trainer_utils import has_length

from safe_modules.fixes.data import _loaders
from safe_modules.fixes.saves import _versioned

FILE, VERSION = "global_batch.pt", 1


def of(loader: Any, arguments: Any) -> int | None:
    size = _loaders.global_batch(loader) if _loaders.is_prepared(loader) else None
    return size and size * arguments.gradient_accumulation_steps


def save(size: int, folder: str) -> None:
    _versioned.write(Path(folder, FILE), VERSION, examples=size)


def saved(folder: str, loader: Any, arguments: Any, state: Any) -> int | None:
    """Without our file, it is estimated from the steps and the epochs that have passed, where those show a change."""
    if (size := _versioned.read(Path(folder, FILE), VERSION, "examples")) is not None:
        return size
    if not (state.epoch and has_length(loader) and has_length(loader.dataset)):
        return None
    then, now = state.global_step / state.epoch, math.ceil(len(loader) / arguments.gradient_accumulation_steps)
    return round(len(loader.dataset) / then) if abs(then - now) > 1 else None
