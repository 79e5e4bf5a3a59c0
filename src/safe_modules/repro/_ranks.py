"""Runs a repro's ranks on the device that it was asked for."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable
from typing import Any, TypeVar

import torch

import safe_modules
from safe_modules.testing import RankFailure, run_ranks

Result = TypeVar("Result")


def on_ranks(function: Callable[..., Result], world_size: int, device: str, *args: Any) -> list[Result]:
    """Call `function(device, *args)` on each rank, with the fixes that are on in this process."""
    try:
        return _launch(function, world_size, device, args)
    except RankFailure as failure:
        print(failure, file=sys.stderr)  # A repro turns the error into a verdict, but its log should still show it.
        raise


def _launch(function: Callable[..., Result], world_size: int, device: str, args: tuple[Any, ...]) -> list[Result]:
    if device == "cpu":
        return run_ranks(function, world_size, device, *args)
    fixes = [entry.id for entry in safe_modules.status() if entry.state != "disabled"]
    # NCCL refuses two ranks on one GPU; gloo lets them share it.
    backend = "nccl" if torch.cuda.device_count() >= world_size else "gloo"
    return run_ranks(_spawned, world_size, fixes, function, device, *args, backend=backend, start_method="spawn")


def _spawned(fixes: list[str], function: Callable[..., Result], *args: Any) -> Result:
    safe_modules.patch_all(only=fixes)
    os.environ["LOCAL_RANK"] = str(torch.cuda.current_device())
    return function(*args)


def random_tensor(*shape: int, seed: int, device: str = "cpu", dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).to(device)
