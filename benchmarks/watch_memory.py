"""The memory of a rank that is watched for 100,000 steps. Its bounded histories are full by step 20,000."""

import gc

from _memory import resident
from _table import report
from watch import WATCHERS, build, timed, toy

import safe_modules
from safe_modules.testing import run_ranks


def growth_in_kb(strategy):
    safe_modules.patch_all(only=WATCHERS)
    model, x = toy()
    step, sizes = build(strategy, model), []
    for steps in (20_000, 80_000):
        timed(step, x, steps)
        gc.collect()
        sizes.append(resident("VmRSS"))
    return (sizes[1] - sizes[0]) // 1024


if __name__ == "__main__":
    figures = ", ".join(str(max(run_ranks(growth_in_kb, 2, each, timeout=1800))) for each in ("DDP", "FSDP2"))
    report("KB by which a rank grows from step 20,000 to 100,000, under DDP and FSDP2", figures, "no growth")
