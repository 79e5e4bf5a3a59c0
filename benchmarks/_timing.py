"""Times rival versions of a step in turns, so that a slow moment of the machine hits them all alike."""

import statistics
import time

import torch.distributed as dist


def interleaved(steps, rounds, warmup=2):
    """Seconds of each round, by name. Every rank must call it with the same names."""
    seconds = {name: [] for name in steps}
    for round_number in range(-warmup, rounds):
        for name in list(steps)[:: 1 if round_number % 2 else -1]:
            if dist.is_initialized():
                dist.barrier()
            start = time.perf_counter()
            steps[name]()
            if round_number >= 0:
                seconds[name].append(time.perf_counter() - start)
    return seconds


def ratio(seconds, name, baseline):
    return statistics.median(a / b for a, b in zip(seconds[name], seconds[baseline], strict=True))
