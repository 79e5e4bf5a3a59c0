"""What the repros of accelerate's loaders share."""

from __future__ import annotations

from typing import Any

from accelerate import Accelerator
from torch.utils.data import DataLoader


def prepared(accelerator: Accelerator, examples: Any, **options: Any) -> Any:
    return accelerator.prepare(DataLoader(examples, **{"batch_size": 2, **options}))
