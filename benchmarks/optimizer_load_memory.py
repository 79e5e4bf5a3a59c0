"""A rank's peak memory in `load_optimizer`, beside its shard plus one FSDP unit's state. Target: at most 1. Linux."""

import ctypes
import re
import tempfile
from pathlib import Path

import torch
import torch._dynamo
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy

from safe_modules.checkpoint import load_optimizer
from safe_modules.testing import run_ranks

RANKS, UNITS, WIDTH = 2, 8, 2048
UNIT_STATE = 2 * 4 * 3 * (WIDTH + 1) * WIDTH  # Two float32 moments for three layers.


class Unit(nn.Sequential):
    def __init__(self):
        super().__init__(*(nn.Linear(WIDTH, WIDTH) for _ in range(3)))


def build(kind):
    model = nn.Sequential(*(Unit() for _ in range(UNITS)))
    if kind == "FSDP2":
        for module in (*model, model):
            fully_shard(module, mesh=init_device_mesh("cpu", (RANKS,)))
    else:
        model = FullyShardedDataParallel(
            model,
            device_id=torch.device("cpu"),
            auto_wrap_policy=ModuleWrapPolicy([Unit]),
            use_orig_params=kind == "FSDP1",
        )
    return model, torch.optim.AdamW(model.parameters())


def save(kind, folder):
    model, optimizer = build(kind)
    model(torch.ones(1, WIDTH)).sum().backward()
    optimizer.step()
    dcp.save({"optimizer": get_optimizer_state_dict(model, optimizer)}, checkpoint_id=folder)


def resident(field):
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def peak_growth(kind, folder):
    ctypes.CDLL(None).mallopt(-3, 1 << 16)  # M_MMAP_THRESHOLD: count what is held, not what malloc has cached.
    model, optimizer = build(kind)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = resident("VmRSS")
    load_optimizer(model, optimizer, folder)
    return resident("VmHWM") - before


if __name__ == "__main__":
    allowed = UNIT_STATE * (UNITS / RANKS + 1)
    for kind in ("FSDP1", "FSDP1 with flat parameters", "FSDP2"):
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(save, RANKS, kind, folder)
            peak = max(run_ranks(peak_growth, RANKS, kind, folder))
        print(f"{kind}: {peak / 2**20:.0f} MiB of {allowed / 2**20:.0f} allowed, ratio {peak / allowed:.2f}")
