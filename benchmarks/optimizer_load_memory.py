"""A rank's peak memory in `load_optimizer`, beside its shard plus one FSDP unit's state. Target: at most 1. Linux."""

import tempfile

import torch
import torch._dynamo
import torch.distributed.checkpoint as dcp
from _memory import count_only_what_is_held, reset_peak, resident
from _table import report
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


def peak_growth(kind, folder):
    count_only_what_is_held()
    model, optimizer = build(kind)
    reset_peak()
    before = resident("VmRSS")
    load_optimizer(model, optimizer, folder)
    return resident("VmHWM") - before


if __name__ == "__main__":
    allowed = UNIT_STATE * (UNITS / RANKS + 1)
    for kind in ("FSDP1", "FSDP1 with flat parameters", "FSDP2"):
        with tempfile.TemporaryDirectory() as folder:
            run_ranks(save, RANKS, kind, folder)
            peak = max(run_ranks(peak_growth, RANKS, kind, folder))
        report(f"{kind}: peak memory of the load, over a shard plus one unit's state", peak / allowed, 1)
