"""Counts what a rank receives and opens in a sharded save and load. Each rank is a thread, with real files."""

import collections
import functools
import os
import pickle
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from _table import report

from safe_modules._runtime.ranks import Ranks
from safe_modules.fixes.saves import _loading, _saving

SIZES = (8, 256, 4096)
FILE_EVENTS = ("open", "os.listdir", "os.scandir")
here = threading.local()


class Job:
    """The ranks take turns, since thousands of threads that all want to run spend their time on the GIL."""

    def __init__(self, size):
        self.offers, self.shared = [None] * size, {}
        self.turns = [threading.Semaphore(rank == 0) for rank in range(size)]

    def exchange(self, rank, value, combine):
        self.offers[rank] = value
        if rank == len(self.offers) - 1:
            self.result = combine(self.offers)
        self.hand_over(rank)
        self.wait_for_turn(rank)
        return self.result

    def hand_over(self, rank):
        self.turns[(rank + 1) % len(self.turns)].release()

    def wait_for_turn(self, rank):
        assert self.turns[rank].acquire(timeout=120), "another rank has failed"


class Simulated(Ranks):
    store = None

    def __init__(self, job, rank):
        super().__init__(None, rank, len(job.offers))
        self.job, self.has_peers, self.is_first = job, True, rank == 0

    def once(self, name, make):
        return self.job.shared.setdefault((name, self.rank), make())

    def largest(self, values, device=None):
        here.counts.update(rounds=1, bytes=8 * len(values))
        return self.job.exchange(self.rank, values, lambda offers: list(map(max, zip(*offers, strict=True))))

    def from_rank(self, rank, value):
        value = self.job.exchange(self.rank, value, lambda offers: offers[rank])
        here.counts.update(rounds=1, bytes=len(pickle.dumps(value)))
        return value


def count_files(event, args):
    if event in FILE_EVENTS and hasattr(here, "counts"):
        here.counts["opens"] += 1


def write_as_zero_3_does(folder, rank, writes):
    shards = [f"global_step1/zero_pp_rank_{rank}_mp_rank_00_{kind}_states.pt" for kind in ("model", "optim")]
    os.makedirs(folder / "global_step1", exist_ok=True)
    for name in (*shards, f"rng_state_{rank}.pth", *["trainer_state.json"] * (rank == 0)):
        writes.write(str(folder / name), lambda path: Path(path).write_text("{}"))
        here.counts["opens"] -= 1  # The library's own.


def run_rank(job, root, rank):
    ranks, counts = Simulated(job, rank), []

    def save(step):
        folder = root / f"checkpoint-{step}"
        description = _saving.Save(folder, "trainer", "fix", [], ["trainer_state.json"], {})
        _saving.save_together(description, functools.partial(write_as_zero_3_does, folder, rank), ranks)

    def load():
        assert _loading.Load(ranks, print, lambda name: True).newest(root, r"checkpoint-(\d+)").name == "checkpoint-2"

    job.wait_for_turn(rank)
    for action in (lambda: save(1), lambda: save(2), load):
        counts.append(collections.Counter())
        here.counts = counts[-1]
        action()
    job.hand_over(rank)
    return counts


def worst_counts(size):
    with tempfile.TemporaryDirectory() as root, ThreadPoolExecutor(size) as pool:
        everyones = list(pool.map(functools.partial(run_rank, Job(size), Path(root)), range(size)))
    return [functools.reduce(collections.Counter.__or__, counts) for counts in zip(*everyones, strict=True)]


if __name__ == "__main__":
    worst_counts(2)  # So that no import is counted.
    sys.addaudithook(count_files)
    by_action = zip(*map(worst_counts, SIZES), strict=True)
    for action, row in zip(("a job's first save", "a later save", "a load"), by_action, strict=True):
        figure = "; ".join(f"{counts['rounds']}, {counts['bytes']} and {counts['opens']}" for counts in row)
        report(
            f"Rounds, bytes received and opens of any rank in {action}, at 8, 256 and 4,096 ranks", figure, "no growth"
        )
