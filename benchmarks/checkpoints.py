"""Saves and loads on two ranks, patched beside stock."""

import os
import shutil
import statistics
import tempfile
import time

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from _memory import reset_peak, resident
from _table import report
from accelerate import Accelerator
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safe_modules
from safe_modules.fixes._repro.trainer import quiet_trainer
from safe_modules.testing import run_ranks

ROUNDS = {100: 9, 1000: 5}
WIDTH = 1024  # With Adam's moments, a layer is 12.6 MB.


class Layers(nn.Sequential):
    def forward(self, x, labels=None):
        return {"loss": super().forward(x).sum()}


def stepped(model, optimizer):
    model(torch.ones(WIDTH))["loss"].backward()
    optimizer.step()
    optimizer.zero_grad()


def with_accelerate(model, folder):
    accelerator = Accelerator(cpu=True)
    stepped(*accelerator.prepare(model, torch.optim.AdamW(model.parameters())))
    return lambda: accelerator.save_state(folder), lambda: accelerator.load_state(folder, map_location="cpu")


def with_trainer(model, folder):
    data = [{"x": torch.ones(WIDTH)}] * 4
    trainer = quiet_trainer("cpu", folder, model, data, max_steps=1, save_strategy="no")
    trainer.train()

    def load():
        # A resume, up to its first step.
        trainer._inner_training_loop = lambda **_: trainer._load_optimizer_and_scheduler(f"{folder}/checkpoint-1")
        trainer.train(resume_from_checkpoint=True)

    return lambda: trainer._save_checkpoint(trainer.model_wrapped, None), load


def with_dcp(model, folder):
    fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    stepped(model, optimizer := torch.optim.AdamW(model.parameters()))
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
    return lambda: dcp.save(state, checkpoint_id=folder), lambda: dcp.load(state, checkpoint_id=folder)


def cost(action):
    dist.barrier()
    reset_peak()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start, resident("VmHWM")


def measure(saver, megabytes, folder):
    safe_modules.patch_all()
    save, load = saver(Layers(*(nn.Linear(WIDTH, WIDTH) for _ in range(round(megabytes / 12.6)))), folder)
    rounds = []
    for number in range(ROUNDS[megabytes] + 1):
        costs = {}
        for patched in (False, True)[:: 1 if number % 2 else -1]:
            safe_modules.patch_all(only=None if patched else ())
            if dist.get_rank() == 0:
                shutil.rmtree(folder, ignore_errors=True)
                os.sync()
            costs[patched] = (*cost(save), *cost(load))
        rounds.append([a / b for a, b in zip(costs[True], costs[False], strict=True)] + [costs[True][0]])
    return [statistics.median(column) for column in zip(*rounds[1:], strict=True)]


if __name__ == "__main__":
    for name, saver in (("`save_state`", with_accelerate), ("Trainer", with_trainer), ("DCP", with_dcp)):
        with tempfile.TemporaryDirectory() as root:
            small, large = (run_ranks(measure, 2, saver, size, f"{root}/run", timeout=900)[0] for size in ROUNDS)
        report(f"{name}: save of 100 MB and 1 GB, over unpatched", f"{small[0]:.2f}, {large[0]:.2f}", 1.15)
        report(f"{name}: load of 100 MB and 1 GB, over unpatched", f"{small[2]:.2f}, {large[2]:.2f}", 1.2)
        report(f"{name}: peak memory, worst of the four, over unpatched", max(*small[1:4:2], *large[1:4:2]), 1.1)
        report(f"{name}: save of 1 GB, over that of 100 MB", f"{large[4] / small[4]:.1f}", "about 10")
