"""What the watchers cost a healthy job: time, and calls to the store.

A step is timed in blocks, with the watchers on and off in turns on one model. The figure is the ratio of the sums, so
that the samples count, to which the share of a core that the background thread takes is added. The ranks of the
store's figures are our own objects, taking turns on one real store in this process.
"""

import os
import random
import statistics
import threading
import time

import torch
import torch.distributed as dist
from _table import report
from _timing import with_error
from store import SIZES, CountingStore
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import safe_modules
from safe_modules._probes.deadlock import Collective, Wait, find_deadlock
from safe_modules._runtime.board import Board
from safe_modules.fixes.watch import _samples
from safe_modules.fixes.watch._roll_call import RollCall
from safe_modules.fixes.watch._stall_message import Whereabouts, describe
from safe_modules.fixes.watch.following import FOLLOWING
from safe_modules.fixes.zero.repro.towers import TowersJob, initialize
from safe_modules.testing import RankFailure, run_ranks

WATCHERS = [fix.id for fix in FOLLOWING.serves]
BLOCKS, STEPS_IN_A_BLOCK = 86, 3


def build(strategy, model):
    """Returns the step."""
    if strategy == "ZeRO-3":
        engine = initialize(model, TowersJob({"stage": 3, "reduce_bucket_size": 4 * 256**2}, []))
        return lambda x: (engine.backward(engine(x).square().mean()), engine.step())
    if strategy == "DDP":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        for unit in (*model, model):
            fully_shard(unit, mesh=init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5)
    return lambda x: (model(x).square().mean().backward(), optimizer.step(), optimizer.zero_grad())


def transformer():
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(256, 4, 1024, 0, batch_first=True) for _ in range(4))
    return nn.Sequential(*layers), torch.randn(4, 128, 256)


def toy():
    return nn.Sequential(nn.Linear(4, 4)), torch.randn(2, 4)


def timed(step, x, steps):
    dist.barrier()
    start = time.perf_counter()
    for _ in range(steps):
        step(x)
    return time.perf_counter() - start


def threads_share_of_a_core(step, x):
    torch.optim.SGD([torch.zeros(1)])  # It ended while the watchers were off, and this starts it again.
    (thread,) = (each for each in threading.enumerate() if each.name == "safe-modules")
    clock = time.pthread_getcpuclockid(thread.ident)
    timed(step, x, 10)
    before, seconds = time.clock_gettime(clock), timed(step, x, 40)
    return (time.clock_gettime(clock) - before) / seconds


def step_cost(strategy, make, steps):
    """The seconds of a step in each block, with the watchers off and on, and the thread's share."""
    safe_modules.patch_all(only=WATCHERS)
    model, x = make()
    step, order, seconds = build(strategy, model), random.Random(0), {False: [], True: []}
    safe_modules.patch_all(only=())
    timed(step, x, 3)
    for _ in range(BLOCKS):
        for is_on in order.sample([False, True], 2):
            safe_modules.patch_all(only=WATCHERS if is_on else ())
            seconds[is_on].append(timed(step, x, steps) / steps)
    safe_modules.patch_all(only=WATCHERS)
    share = threads_share_of_a_core(step, x) if make is transformer else 0
    assert not any(entry.fired or entry.state == "incompatible" for entry in safe_modules.status())
    return seconds[False], seconds[True], share


def unpatched_step(strategy, level):
    os.environ["TORCH_DISTRIBUTED_DEBUG"] = level
    dist.set_debug_level_from_env()
    dist.init_process_group("gloo")
    model, x = transformer()
    step = build(strategy, model)
    return statistics.median(timed(step, x, 1) for _ in range(12))


def cost_of_detail(strategy):
    """It is fixed when a group is made, so its jobs take turns with plain ones."""

    def seconds(level):
        return run_ranks(unpatched_step, 2, strategy, level, backend=None)[0]

    try:
        return f"{statistics.median(seconds('DETAIL') / seconds('OFF') for _ in range(3)):.2f}"
    except RankFailure:
        return "it crashes"


def store_cost(size):
    """The busiest rank's calls and bytes in the two seconds in which a sample is posted and compared."""
    store = dist.HashStore()
    counters = [CountingStore(store) for _ in range(size)]
    calls = [RollCall(Board(counter, rank), size, lambda _: False) for rank, counter in enumerate(counters)]
    comparisons = [_samples.Comparison(each) for each in calls]
    for position in range(2):  # The first also meets the news that the ranks have joined.
        before = [(each.calls, each.bytes) for each in counters]
        sample = _samples.Sample(
            FOLLOWING, "0f3c5a7e.1", f"{position}.4096", range(size), 512, (2**31, 2**31), dict, None
        )
        for tick in range(2):
            for call, comparison in zip(calls, comparisons, strict=True):
                _samples.offered.extend([sample] * (tick == 0))
                call.listen()
                comparison.tick()
    assert all(kept.is_equal for each in comparisons for kept in each._kept.values())
    spent = [(each.calls - calls, each.bytes - sent) for each, (calls, sent) in zip(counters, before, strict=True)]
    return tuple(map(max, zip(*spent, strict=True)))


def stall(size):
    """Rank 3001 makes a barrier, while the others wait for it in their tensor-parallel groups and then the world."""

    def where(rank):
        first, is_odd = rank - rank % 8, rank == 3001
        group, members = (f"tp{rank // 8}", range(first, first + 8)) if first == 3000 else ("0", range(size))
        group, members = ("logs", range(size)) if is_odd else (group, members)
        wait = Wait((Collective(group, members, "barrier" if is_odd else "all_reduce", "nccl", 9),), {group: 9}, True)
        return Whereabouts(wait, f"train.py:{88 if is_odd else 71}", "backward" * (not is_odd), "in step 7")

    everyone, start = {rank: where(rank) for rank in range(size)}, time.perf_counter()
    deadlock = find_deadlock({rank: each.wait for rank, each in everyone.items()})
    assert len(deadlock.ranks) == size
    lines = describe(everyone, size, deadlock, None, 10, 600).message.splitlines()
    return f"{len(lines)} lines of up to {max(map(len, lines))} characters, in {time.perf_counter() - start:.2f} s"


if __name__ == "__main__":
    for strategy in ("DDP", "FSDP2", "ZeRO-3"):
        off, on, share = run_ranks(step_cost, 2, strategy, transformer, STEPS_IN_A_BLOCK, timeout=1200)[0]
        figure = with_error(sum(on) / sum(off) + share, [a / b for a, b in zip(on, off, strict=True)])
        what = f"healthy step of {statistics.mean(off) * 1000:.0f} ms, samples included, over unpatched"
        report(f"{strategy}: {what}", figure, 1.01)
        report(f"{strategy}: the same for `TORCH_DISTRIBUTED_DEBUG=DETAIL`", cost_of_detail(strategy))
    off, on = map(statistics.mean, run_ranks(step_cost, 2, "DDP", toy, 50)[0][:2])
    report(f"Microseconds added to a DDP step of {off * 1e6:.0f}, on a model of 20 weights", round((on - off) * 1e6))
    figures = "; ".join("{} and {}".format(*store_cost(size)) for size in SIZES)
    report("Store calls and bytes per rank for a sample, at 8, 256 and 4,096 ranks", figures, "no growth")
    report("The message for a stall of 4,096 ranks", stall(4096), "one screen")
