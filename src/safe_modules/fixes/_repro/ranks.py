"""Runs a repro's ranks on the device that it was asked for."""

from __future__ import annotations

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor

import safe_modules
from safe_modules.fixes._repro import relay
from safe_modules.testing import RankFailure, run_ranks

Result = TypeVar("Result")

START_METHODS = {"cuda": "forkserver"}
"""For the devices whose ranks are not plain forks, which CUDA does not survive. A rehearsal adds the CPU."""

NCCL_SHARES_A_GPU = "NCCL_SHARES_A_GPU"
"""A variable. NCCL refuses two ranks on one GPU, unless it takes them for two hosts. NVIDIA does not support that."""

_OVER_LOOPBACK = {"NCCL_SOCKET_IFNAME": "lo", "NCCL_NET": "Socket", "NCCL_IB_DISABLE": "1", "NCCL_RAS_ENABLE": "0"}


def on_ranks(function: Callable[..., Result], world_size: int, device: str, *args: Any) -> list[Result]:
    """Call `function(device, *args)` on each rank, with the fixes that are on in this process."""
    try:
        return _launch(function, world_size, device, args)
    except RankFailure as failure:
        print(failure, file=sys.stderr)  # A repro turns the error into a verdict, but its log should still show it.
        raise


def _launch(function: Callable[..., Result], world_size: int, device: str, args: tuple[Any, ...]) -> list[Result]:
    if device == "cpu" and device not in START_METHODS:
        return run_ranks(function, world_size, device, *args)
    # The job is pickled on a simulated device too, to show there that it can be.
    start_method, job = START_METHODS.get(device, "fork"), pickle.dumps((function, args))
    fixes = (
        [entry.id for entry in safe_modules.status() if entry.state != "disabled"] if start_method != "fork" else None
    )
    with tempfile.TemporaryDirectory(prefix="safe-modules-ranks-") as folder:
        return run_ranks(
            _on_accelerator, world_size, device, folder, fixes, job, backend=None, start_method=start_method
        )


def take_a_device(device: str) -> str:
    """Returns the back end for this rank's group."""
    if device == "cpu":
        return "gloo"
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    devices = torch.get_device_module(device)
    index = rank % devices.device_count()
    devices.set_device(index)
    os.environ["LOCAL_RANK"] = str(index)
    if device == "cuda" and devices.device_count() >= world_size:
        return "nccl"
    if device == "cuda" and os.environ.get(NCCL_SHARES_A_GPU):
        os.environ.update(_OVER_LOOPBACK, NCCL_HOSTID=f"rank-{rank}")
        return "nccl"
    relay.register(torch.device(device, index))
    return relay.BACKEND


def _on_accelerator(device: str, folder: str, fixes: list[str] | None, job: bytes) -> Any:
    """`fixes` are those to turn on, in a process that has not inherited them."""
    rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group(
        take_a_device(device), init_method=f"file://{folder}/store", rank=rank, world_size=world_size
    )
    function, args = pickle.loads(job)
    if fixes is not None:
        safe_modules.patch_all(only=fixes)
    return function(device, *args)


def random_tensor(*shape: int, seed: int, device: str = "cpu", dtype: torch.dtype = torch.float32) -> torch.Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype).to(device)


def whole(tensor: Tensor) -> Tensor:
    return (tensor.full_tensor() if isinstance(tensor, DTensor) else tensor).detach().cpu().clone()
