"""A healthy step on two ranks with every fix on, beside stock: DDP, FSDP1 and FSDP2, clipped and stepped by AdamW."""

import random
import time

import torch
import torch.distributed as dist
from _table import report
from _timing import interleaved, ratio_over_builds
from accelerate import Accelerator, FullyShardedDataParallelPlugin
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.nn.parallel import DistributedDataParallel

import safe_modules
from safe_modules.testing import enable_cpu_fsdp, run_ranks

BUILDS, ROUNDS = 12, 5
UNITS = ModuleWrapPolicy([nn.TransformerEncoderLayer])
RUNS = {
    "DDP": "no collective added",
    "FSDP1": "no collective added",
    "FSDP2": "an all-reduce for each of its 4 units",
    "FSDP1 with a plain `GradScaler`": "one all-reduce",
    "FSDP1 with accelerate's clip of a subset": "one all-reduce",
}


def build(run):
    """Returns the step, and the parameters."""
    torch.manual_seed(0)
    model = nn.Sequential(*(nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4)))
    clip = nn.utils.clip_grad_norm_
    if run == "DDP":
        model = DistributedDataParallel(model)
    elif run == "FSDP2":
        for unit in (*model, model):
            fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    elif "accelerate" in run:
        enable_cpu_fsdp()
        model[0].linear1.bias.requires_grad_(False)
        plugin = FullyShardedDataParallelPlugin(1, auto_wrap_policy=UNITS, use_orig_params=True)
        accelerator = Accelerator(fsdp_plugin=plugin)
        model, clip = accelerator.prepare(model), accelerator.clip_grad_norm_
    else:
        model = FullyShardedDataParallel(model, auto_wrap_policy=UNITS, device_id=torch.device("cpu"))

        def clip(_, max_norm):
            model.clip_grad_norm_(max_norm)

    parameters = [each for each in model.parameters() if each.requires_grad]
    optimizer, scaler = torch.optim.AdamW(parameters), torch.amp.GradScaler("cpu", enabled="Scaler" in run)

    def step(x):
        optimizer.zero_grad()
        scaler.scale(model(x).square().mean()).backward()
        scaler.unscale_(optimizer)
        clip(parameters, 1000.0)  # A limit that binds would make the subset's run differ from stock's.
        scaler.step(optimizer)
        scaler.update()

    return step, parameters


def measure(run):
    x, order, seconds = torch.randn(4, 128, 256), random.Random(0), {False: [], True: []}
    for _ in range(BUILDS):  # Where a model lies in memory is worth a few percent, so they are built many times.
        jobs = {}
        for round_number in range(-2, ROUNDS):
            for patched in order.sample([False, True], 2):
                safe_modules.patch_all(only=None if patched else ())
                jobs[patched] = jobs.get(patched) or build(run)
                for _ in range(2):  # The first warms the caches again.
                    dist.barrier()
                    start = time.perf_counter()
                    jobs[patched][0](x)
                if round_number >= 0:
                    seconds[patched].append(time.perf_counter() - start)
        assert all(map(torch.equal, jobs[False][1], jobs[True][1]))
    return ratio_over_builds(seconds, BUILDS)


def all_reduce_microseconds():
    flags = torch.ones(12, dtype=torch.uint8)
    seconds = interleaved({"flags": lambda: dist.all_reduce(flags, dist.ReduceOp.MAX)}, 501)["flags"]
    return round(sorted(seconds)[250] * 1e6)


if __name__ == "__main__":
    for run, added in RUNS.items():
        figure = run_ranks(measure, 2, run, timeout=900)[0]
        report(f"{run}: healthy step, over unpatched, with the same bits; {added}", figure, 1.02)
    report(
        "Microseconds for one such all-reduce, between ranks that have just met",
        run_ranks(all_reduce_microseconds, 2)[0],
    )
