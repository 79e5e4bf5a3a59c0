"""A DDP step on two ranks: patched, stock, and with `find_unused_parameters=True`.

Targets: a healthy step takes at most 1.02 times stock on the transformer and 1.05 on the small tensors, and with a
layer unused no longer than with `find_unused_parameters=True`.
"""

import random
import time

import torch
import torch.distributed as dist
from _table import report
from _timing import ratio
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import safe_modules
from safe_modules.testing import run_ranks

FIX = "torch.ddp-unused-parameters"
BUILDS, ROUNDS = 8, 4
MODELS = {
    "transformer": (
        lambda: [nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4)],
        (4, 128, 256),
    ),
    "800 small tensors": (lambda: [nn.Linear(16, 16) for _ in range(400)], (4, 16)),
}


class Stack(nn.ModuleList):
    def forward(self, x, skip):
        for position, layer in enumerate(self):
            x = x if skip and position == 1 else layer(x)
        return x.sum()


def measure(name, variants, skip):
    build, shape = MODELS[name]
    x, order = torch.randn(shape), random.Random(0)
    seconds = {variant: [] for variant in variants}
    for _ in range(BUILDS):  # Where a model lies in memory is worth a few percent, so they are built many times.
        models = {}
        for variant in order.sample(variants, len(variants)):
            safe_modules.patch_all(only=FIX if variant == "patched" else ())
            models[variant] = DistributedDataParallel(Stack(build()), find_unused_parameters=variant == "finding")
        for round_number in range(-2, ROUNDS):
            for variant in order.sample(variants, len(variants)):
                safe_modules.patch_all(only=FIX if variant == "patched" else ())  # The others are really unpatched.
                for _ in range(2):  # The first warms the caches again.
                    models[variant].zero_grad()
                    dist.barrier()
                    start = time.perf_counter()
                    models[variant](x, skip).backward()
                if round_number >= 0:
                    seconds[variant].append(time.perf_counter() - start)
    return seconds


if __name__ == "__main__":
    for name in MODELS:
        healthy = run_ranks(measure, 2, name, ["stock", "patched", "finding"], False, timeout=900)[0]
        unused = run_ranks(measure, 2, name, ["patched", "finding"], True, timeout=900)[0]
        target = 1.02 if name == "transformer" else 1.05
        report(f"{name}: healthy step, over unpatched", ratio(healthy, "patched", "stock"), target)
        report(f"{name}: the same for `find_unused_parameters`", ratio(healthy, "finding", "stock"))
        report(f"{name}: a layer unused, over `find_unused_parameters`", ratio(unused, "patched", "finding"), 1)
