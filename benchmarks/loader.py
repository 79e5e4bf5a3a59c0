"""What following a prepared loader adds to each batch. Target: at most 10 microseconds."""

import random
import statistics

import numpy
import torch
from _table import report
from _timing import interleaved
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

import safe_modules

BATCHES = 2000


class Augmented(Dataset):
    def __init__(self, draw):
        self.draw = draw

    def __len__(self):
        return BATCHES

    def __getitem__(self, index):
        self.draw()
        return index


def added_microseconds(draw):
    safe_modules.patch_all()
    loader = Accelerator(cpu=True).prepare(DataLoader(Augmented(draw), shuffle=True))
    patched = type(loader).__iter__
    passes = {
        "patched": lambda: sum(1 for _ in patched(loader)),
        "stock": lambda: sum(1 for _ in patched.__wrapped__(loader)),
    }
    seconds = interleaved(passes, 30)
    return statistics.median(a - b for a, b in zip(seconds["patched"], seconds["stock"], strict=True)) / BATCHES * 1e6


if __name__ == "__main__":
    report("Microseconds added to a batch", f"{added_microseconds(int):.1f}", 10)
    for name, draw in {
        "torch's": lambda: torch.rand(()),
        "Python's": random.random,
        "numpy's": numpy.random.rand,
    }.items():
        report(f"The same, if the dataset draws from {name} generator", f"{added_microseconds(draw):.1f}", 10)
