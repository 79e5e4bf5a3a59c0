"""How many batches a resume reads before its first step, with workers that draw. Target: the same early and late."""

import multiprocessing
import tempfile
import time

import torch
from _table import report
from accelerate import Accelerator
from torch.utils.data import DataLoader, Dataset

import safe_modules

WORKERS, PREFETCH, STOPS = 2, 2, (1_000, 100_000)
reads = multiprocessing.Value("q", 0)


class Augmented(Dataset):
    def __len__(self):
        return STOPS[-1] + 100

    def __getitem__(self, index):
        with reads.get_lock():
            reads.value += 1
        return index + torch.rand(()).item()


def prepared():
    accelerator = Accelerator(cpu=True)
    loader = DataLoader(Augmented(), shuffle=True, num_workers=WORKERS, prefetch_factor=PREFETCH, collate_fn=list)
    return accelerator, accelerator.prepare(loader)


def resume(folder, stop):
    """The first batch, the batches read for it, and the seconds that it took."""
    accelerator, loader = prepared()
    accelerator.load_state(folder)
    reads.value, start = 0, time.perf_counter()
    first = next(batches := iter(accelerator.skip_first_batches(loader, stop)))
    seconds, count = time.perf_counter() - start, reads.value
    batches.close()
    return first, count, seconds


if __name__ == "__main__":
    safe_modules.patch_all()
    with tempfile.TemporaryDirectory() as root:
        (accelerator, loader), expected = prepared(), {}
        for number, batch in enumerate(loader, start=1):
            if number in STOPS:
                accelerator.save_state(f"{root}/{number}")
            if number - 1 in STOPS:
                expected[number - 1] = batch
        for stop in STOPS:
            first, count, seconds = resume(f"{root}/{stop}", stop)
            assert first == expected[stop], "the resume is not exact"
            report(f"Batches read to resume at batch {stop:,}, in {seconds:.2f} s", count, WORKERS * (PREFETCH + 2) + 4)
