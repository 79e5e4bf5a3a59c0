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


def with_range(ratios):
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def with_error(figure, parts):
    """`parts` are the same figure from separate stretches of the run. Their scatter gives its standard error."""
    return f"{figure:.3f} ± {statistics.stdev(parts) / len(parts) ** 0.5:.3f}"


def ratio_over_builds(seconds, builds):
    """Patched over unpatched, with its error. The rounds of one build are not independent, so each build is a part."""
    ratios = [a / b for a, b in zip(seconds[True], seconds[False], strict=True)]
    rounds = len(ratios) // builds
    parts = [statistics.median(ratios[start : start + rounds]) for start in range(0, len(ratios), rounds)]
    return with_error(statistics.median(ratios), parts)
