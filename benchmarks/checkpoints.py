"""Saves and loads on two ranks, patched beside stock. TMPDIR chooses the disk."""

import os
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import xxhash
from _memory import reset_peak, resident
from _table import report
from _timing import with_range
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


def touch_free_memory():
    """A virtual machine hands it back to its host. Whoever touched it next would pay several times a save."""
    torch.ones(resident("RssAnon"), dtype=torch.uint8)


def cost(action):
    dist.barrier()
    reset_peak()
    start = time.perf_counter()
    action()
    dist.barrier()
    return time.perf_counter() - start, resident("VmHWM")


def leave_the_cache(folder):
    """Write the files out and drop their pages, so that the next reader gets them from the disk."""
    if dist.get_rank() == 0:
        for path in filter(Path.is_file, Path(folder).rglob("*")):
            with path.open("rb") as file:
                os.fsync(file)
                os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def hashing_alone(folder):
    """The seconds that a rank's half of the files takes to hash, if it is in memory: the floor under any checksum."""
    size = sum(path.stat().st_size for path in Path(folder).rglob("*") if path.is_file())
    half = torch.ones(size // 2, dtype=torch.uint8).numpy()
    return cost(lambda: xxhash.xxh3_64_digest(half))[0]


def costs_of(save, load, folder):
    """Seconds, and bytes for the two peaks."""
    if dist.get_rank() == 0:
        shutil.rmtree(folder, ignore_errors=True)
        os.sync()
    costs = {}
    touch_free_memory()
    costs["save"], costs["save's peak"] = cost(save)
    touch_free_memory()
    costs["load"], costs["load's peak"] = cost(load)
    costs["hash"] = hashing_alone(folder)
    costs["save to disk"] = costs["save"] + cost(lambda: leave_the_cache(folder))[0]
    costs["cold load"] = cost(load)[0]
    return costs


def measure(saver, megabytes, folder, count, costs_of=costs_of):
    """Each round's costs, unpatched and patched."""
    safe_modules.patch_all()
    save, load = saver(Layers(*(nn.Linear(WIDTH, WIDTH) for _ in range(round(megabytes / 12.6)))), folder)
    rounds = []
    for number in range(count + 1):
        rounds.append({})
        for patched in (False, True)[:: 1 if number % 2 else -1]:
            safe_modules.patch_all(only=None if patched else ())
            rounds[-1][patched] = costs_of(save, load, folder)
    return rounds[1:]


def ratios(rounds, what):
    return [each[True][what] / each[False][what] for each in rounds]


def typical(rounds, what, patched=True):
    return statistics.median(each[patched][what] for each in rounds)


SAVERS = {"`save_state`": with_accelerate, "Trainer": with_trainer, "DCP": with_dcp}

if __name__ == "__main__":
    for name, saver in SAVERS.items():
        with tempfile.TemporaryDirectory() as root:
            runs = ((saver, size, f"{root}/run", count) for size, count in ROUNDS.items())
            small, large = (run_ranks(measure, 2, *each, timeout=900)[0] for each in runs)
        for what, target in (("save", 1.15), ("load", 1.2)):
            figures = ", ".join(with_range(ratios(rounds, what)) for rounds in (small, large))
            report(f"{name}: {what} of 100 MB and 1 GB, over unpatched", figures, target)
        floors = (1 + typical(large, "hash", False) / typical(large, what, False) for what in ("save", "load"))
        report(f"{name}: the floor for that save and load of 1 GB", ", ".join(f"{each:.2f}" for each in floors))
        for what, target in (("save to disk", 1.15), ("cold load", 1.2)):
            unpatched = f"{typical(large, what, patched=False):.1f} s unpatched"
            report(f"{name}: {what} of 1 GB, over its {unpatched}", with_range(ratios(large, what)), target)
        peaks = (ratios(rounds, what) for rounds in (small, large) for what in ("save's peak", "load's peak"))
        report(f"{name}: peak memory, worst of the four, over unpatched", max(map(statistics.median, peaks)), 1.1)
        growth = typical(large, "save") / typical(small, "save")
        report(f"{name}: save of 1 GB, over that of 100 MB", f"{growth:.1f}", "about 10")
