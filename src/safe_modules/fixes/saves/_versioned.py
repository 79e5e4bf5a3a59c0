"""The small files that we add to a checkpoint."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from safe_modules._runtime.events import deliberate


def write(path: Path, version: int, **content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    torch.save({"version": version, **content}, path)


def read(path: Path, newest_version: int, key: str) -> Any:
    """`None` if there is no such file."""
    if not path.is_file():
        return None
    content = torch.load(path, map_location="cpu", weights_only=True)
    if content["version"] > newest_version:
        problem = f"{path} has format {content['version']}, and this safe_modules reads up to {newest_version}"
        raise deliberate(ValueError(problem))
    return content[key]
