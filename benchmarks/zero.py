"""A healthy ZeRO step on two ranks, patched beside stock."""

import random
import time

import torch
import torch.distributed as dist
from _memory import count_only_what_is_held, reset_peak, resident
from _table import report
from _timing import ratio_over_builds
from torch import nn

import safe_modules
from safe_modules.fixes.zero.repro.towers import TowersJob, gathered_weights, initialize
from safe_modules.testing import run_ranks

BUILDS, ROUNDS = 12, 5


def build(stage, width, layers):
    torch.manual_seed(0)
    model = nn.Sequential(
        *(nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True) for _ in range(layers))
    )
    zero = {"stage": stage, "reduce_bucket_size": 4 * width**2, "overlap_comm": stage == 2}
    return initialize(model, TowersJob(zero | {"stage3_param_persistence_threshold": 10**6}, []))


def step(engine, x):
    engine.backward(engine(x).square().mean())
    engine.step()


def measure(stage):
    x, order, seconds = torch.randn(4, 128, 256), random.Random(0), {False: [], True: []}
    for _ in range(BUILDS):  # Where a model lies in memory is worth a few percent, so they are built many times.
        engines = {}
        for round_number in range(-2, ROUNDS):
            for patched in order.sample([False, True], 2):
                safe_modules.patch_all(only=None if patched else ())
                engines[patched] = engines.get(patched) or build(stage, 256, 4)
                for _ in range(2):  # The first warms the caches again.
                    dist.barrier()
                    start = time.perf_counter()
                    step(engines[patched], x)
                if round_number >= 0:
                    seconds[patched].append(time.perf_counter() - start)
        assert torch.equal(*(gathered_weights(engine.module) for engine in engines.values()))
    return ratio_over_builds(seconds, BUILDS)


def peak(patched):
    safe_modules.patch_all(only=None if patched else ())
    count_only_what_is_held()
    before, engine = resident("VmRSS"), build(2, 512, 16)
    reset_peak()
    for _ in range(3):
        step(engine, torch.randn(1, 8, 512))
    return resident("VmHWM") - before


if __name__ == "__main__":
    for stage in (1, 2, 3):
        report(
            f"ZeRO-{stage}: healthy step, over unpatched, with the same bits",
            run_ranks(measure, 2, stage, timeout=900)[0],
            1.02,
        )
    stock, patched = (max(run_ranks(peak, 2, patched)) for patched in (False, True))
    report("ZeRO-2: peak memory of the first three steps, over unpatched", patched / stock, 1.1)
